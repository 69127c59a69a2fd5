"""One runtime, from a fresh process to its first answer: `python first_answer.py RUNTIME MODEL.onnx INPUTS.npz`.

It prints the clock at that answer, and its peak memory after a few more. It imports nothing that a user would not.
"""

import sys
import time

import numpy as np


def shunter_runner(path, threads=None):
    import shunter

    pipeline = shunter.Runtime(threads=threads).load_pipeline(path)
    return lambda inputs: [x.numpy() for x in pipeline(**inputs).values()]


def onnxruntime_runner(path, threads=0):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino_runner(path, threads=0):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


RUNNERS = {"Shunter": shunter_runner, "ONNX Runtime": onnxruntime_runner, "OpenVINO": openvino_runner}

if __name__ == "__main__":
    runtime, model, arrays = sys.argv[1:]
    run, given = RUNNERS[runtime](model), dict(np.load(arrays))
    run(given)
    answered = time.time()
    for _ in range(4):
        run(given)
    with open("/proc/self/status") as status:
        print(answered, next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024)
