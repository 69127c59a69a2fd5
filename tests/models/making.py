"""Small models from ONNX's text form, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_of(text, opset=17, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> model {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def peers_answers(model, inputs):
    """Without its rewrites, so that it computes what the model says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True))


def checked(rt, model, *calls, tolerance=2e-5):
    """The model as a pipeline, once it has agreed with ONNX Runtime on each call's inputs."""
    pipeline = rt.load_pipeline(model.SerializeToString())
    for inputs in calls:
        results = pipeline(**inputs)
        for name, wanted in peers_answers(model, inputs).items():
            np.testing.assert_allclose(results[name].numpy(), wanted, tolerance, tolerance, err_msg=name, strict=True)
    return pipeline


def dense_layer(rows=96, columns=160):
    """Its weights are large enough to be packed."""
    text = f"(float[n, {rows}] x) => (float[n, {columns}] y) {{ p = MatMul(x, w) s = Add(p, b) y = Relu(s) }}"
    return model_of(text, w=normal(rows, columns, seed=1), b=normal(columns, seed=2))


def renamed(model, names):
    for values in (model.graph.input, model.graph.output):
        for x in values:
            x.name = names.get(x.name, x.name)
    for node in model.graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
    return model
