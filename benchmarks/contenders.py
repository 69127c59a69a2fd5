"""Each library at its best ordinary use. A peer is imported only in its own process."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import minilm
from benchmarks.cases import TOP, Array, Case
from examples.minilm import compile_encoder

Call = Callable[[], Any]
PEERS = ("numpy", "torch", "onnxruntime")


def _scale(case: Case) -> float:
    return 1 / math.sqrt(case.shapes[0][-1])


def _causal_mask(case: Case) -> Array:
    length = case.shapes[0][-2]
    return np.triu(np.full((length, length), -np.inf, np.float32), 1)


def _fastest(forms: Sequence[Callable[[], Call]]) -> Call:
    """They are made one at a time, because each may have threads of its own that spin."""
    seconds = [math.inf] * len(forms)
    for position, form in [*enumerate(forms)] * 2:
        seconds[position] = min(seconds[position], *timeit.repeat(form(), number=1, repeat=6))
    return forms[seconds.index(min(seconds))]()


def _is_narrow(case: Case) -> bool:
    """Peers may do better to go through float32, which holds every sum of 1,024 int8 products exactly."""
    return case.dtype in ("float16", "int8")


class Contender:
    version: str

    def operand(self, array: Array) -> Any:
        """The array as this library holds it."""
        return array

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        raise NotImplementedError

    def settle(self, call: Call) -> None:
        """Whatever a long-running program would have done by now."""
        for _ in range(3):
            call()


class Numpy(Contender):
    def __init__(self, threads: int) -> None:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
        self.version = np.__version__

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        from scipy.special import softmax

        if case.op == "model":
            return partial(minilm.in_numpy(minilm.read_weights()), *inputs)
        a, b = inputs[0], inputs[-1]
        if _is_narrow(case):  # its own loops for these take seconds
            b = b.astype(np.float32)
            return lambda: (a.astype(np.float32) @ b).astype(case.result_dtype)

        def search() -> Array:
            scores = a @ b.T
            best = np.argpartition(scores, -TOP)[:, -TOP:]
            return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, -1)), -1)

        mask = _causal_mask(case) if case.causal else None

        def attention() -> Array:
            weights = (a * _scale(case)) @ inputs[1].mT
            if mask is not None:
                weights += mask
            weights -= weights.max(-1, keepdims=True)
            np.exp(weights, out=weights)
            result: Array = weights @ b / weights.sum(-1, keepdims=True)
            return result

        return {
            "matmul": lambda: a @ b,
            "search": search,
            "softmax": lambda: softmax(a, -1),
            "add": lambda: a + b,
            "attention": attention,
            "chain": lambda: 1 / (1 + np.exp(-(a * inputs[1] + b))) * a - np.maximum(inputs[1], 0),
            "layer": lambda: softmax(np.maximum(a @ inputs[1] + b, 0), -1),
        }[case.op]


class Torch(Contender):
    def __init__(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.version = torch.__version__

    def operand(self, array: Array) -> Any:
        import torch

        return torch.tensor(array)

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        import torch

        tensors = [self.operand(array) for array in inputs]
        if case.op == "model":
            return partial(minilm.in_torch(), *tensors)
        a, b = tensors[0], tensors[-1]
        if _is_narrow(case):
            weights, result = b.float(), getattr(torch, case.result_dtype)
            own = partial(torch._int_mm if case.dtype == "int8" else torch.matmul, a, b)
            calls: list[Call] = [own, lambda: (a.float() @ weights).to(result)]
            return min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=2)))
        attention = torch.nn.functional.scaled_dot_product_attention
        return {
            "matmul": lambda: a @ b,
            "search": lambda: torch.topk(a @ b.T, TOP).indices,
            "softmax": lambda: torch.softmax(a, -1),
            "add": lambda: a + b,
            "attention": lambda: attention(a, tensors[1], b, is_causal=case.causal),
            "chain": lambda: torch.sigmoid(a * tensors[1] + b) * a - torch.relu(tensors[1]),
            "layer": lambda: torch.softmax(torch.addmm(b, a, tensors[1]).relu_(), -1),
        }[case.op]


class OnnxRuntime(Contender):
    def __init__(self, threads: int) -> None:
        import onnxruntime

        self._threads = threads
        self.version = onnxruntime.__version__

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        from onnx import helper

        if case.op == "attention":
            return self._fastest_attention(case, inputs)
        if case.op == "model":
            return partial(minilm.in_onnx_runtime(self._open), *inputs)
        if _is_narrow(case):
            return self._fastest_narrow_matmul(case, *inputs)
        if case.fresh:
            return self._fresh_matmul(case, inputs)
        node = helper.make_node
        nodes, constants = {
            "matmul": ([node("MatMul", ["a", "b"], ["out"])], {"b": inputs[-1]}),
            "search": (
                [node("MatMul", ["a", "b"], ["scores"]), node("TopK", ["scores", "k"], ["values", "out"])],
                {"b": inputs[-1].T, "k": np.array([TOP])},
            ),
            "softmax": ([node("Softmax", ["a"], ["out"], axis=-1)], {}),
            "add": ([node("Add", ["a", "b"], ["out"])], {}),
            "chain": (
                [
                    node("Mul", ["a", "b"], ["product"]),
                    node("Add", ["product", "c"], ["sum"]),
                    node("Sigmoid", ["sum"], ["gate"]),
                    node("Mul", ["gate", "a"], ["gated"]),
                    node("Relu", ["b"], ["positive"]),
                    node("Sub", ["gated", "positive"], ["out"]),
                ],
                {},
            ),
            "layer": (
                [
                    node("Gemm", ["a", "b", "c"], ["sum"]),
                    node("Relu", ["sum"], ["positive"]),
                    node("Softmax", ["positive"], ["out"], axis=-1),
                ],
                dict(zip("bc", inputs[1:], strict=False)),
            ),
        }[case.op]
        feeds = {name: array for name, array in zip("abc", inputs, strict=False) if name not in constants}
        return self._session(nodes, feeds, constants)

    def _fresh_matmul(self, case: Case, inputs: list[Array]) -> Call:
        """A transposed operand is fed as it lies in memory, and the optimizer folds its Transpose into the MatMul."""
        from onnx import helper

        feeds = dict(zip("ab", inputs, strict=True))
        nodes = []
        for name in case.transposed:
            feeds[f"stored {name}"] = stored = feeds.pop(name).mT
            axes = [*range(stored.ndim - 2), stored.ndim - 1, stored.ndim - 2]
            nodes.append(helper.make_node("Transpose", [f"stored {name}"], [name], perm=axes))
        return self._session([*nodes, helper.make_node("MatMul", ["a", "b"], ["out"])], feeds, {})

    def _fastest_attention(self, case: Case, inputs: list[Array]) -> Call:
        """It has several forms, and none is best everywhere. Each gets its operands in the layout that it wants."""
        from onnx import helper

        node, causal = helper.make_node, case.causal
        _, heads, length, width = case.shapes[0]
        by_head = dict(zip("qkv", inputs, strict=True))
        by_token = {name: x.swapaxes(1, 2).reshape(1, length, -1).copy() for name, x in by_head.items()}

        def contributed(op: str, more: list[str], outputs: list[str], constants: dict[str, Array], **how: int) -> Call:
            nodes = [node(op, [*"qkv", *more], outputs, domain="com.microsoft", num_heads=heads, **how)]
            call = self._session(nodes, by_token, constants)
            return lambda: call().reshape(1, length, heads, width).swapaxes(1, 2)

        plain = [
            node("Transpose", ["k"], ["columns"], perm=[0, 1, 3, 2]),
            node("MatMul", ["q", "columns"], ["products"]),
            node("Mul", ["products", "scale"], ["scores"]),
            *([node("Add", ["scores", "mask"], ["masked"])] if causal else []),
            node("Softmax", ["masked" if causal else "scores"], ["weights"]),
            node("MatMul", ["weights", "v"], ["out"]),
        ]
        constants = {"scale": np.array(_scale(case), np.float32)} | ({"mask": _causal_mask(case)} if causal else {})
        lengths = {"last": np.array([length - 1], np.int32), "total": np.array(length, np.int32)}
        forms = [
            lambda: self._session(plain, by_head, constants),
            lambda: self._session([node("Attention", [*"qkv"], ["out"], is_causal=causal)], by_head, {}, opset=23),
            lambda: contributed("MultiHeadAttention", [], ["out"], {}, unidirectional=causal),
        ]
        if causal:
            more, outputs = ["", "", *lengths], ["out", "all_keys", "all_values"]
            forms.append(lambda: contributed("GroupQueryAttention", more, outputs, lengths, kv_num_heads=heads))
        return _fastest(forms)

    def _fastest_narrow_matmul(self, case: Case, a: Array, b: Array) -> Call:
        """Of the forms that are right: without VNNI, the quickest for int8 saturates."""
        from onnx import TensorProto, helper

        def unsigned(x: Array) -> Array:
            return x.view(np.uint8) ^ 128

        node, zero = helper.make_node, np.array(128, np.uint8)
        widened = [
            node("Cast", ["a"], ["wide"], to=TensorProto.FLOAT),
            node("MatMul", ["wide", "b"], ["product"]),
            node("Cast", ["product"], ["out"], to=helper.np_dtype_to_tensor_dtype(np.dtype(case.result_dtype))),
        ]
        graphs = [
            (widened, a, {"b": b.astype(np.float32)}),
            ([node("MatMulInteger" if case.dtype == "int8" else "MatMul", ["a", "b"], ["out"])], a, {"b": b}),
        ]
        if case.dtype == "int8":
            graphs += [
                ([node("MatMulInteger", ["a", "b", "zero"], ["out"])], unsigned(a), {"b": b, "zero": zero}),
                (
                    [node("MatMulInteger", ["a", "b", "zero", "zero"], ["out"])],
                    unsigned(a),
                    {"b": unsigned(b), "zero": zero},
                ),
            ]
        forms, is_right = [partial(self._session, nodes, {"a": x}, rest) for nodes, x, rest in graphs], case.checker()
        return _fastest([form for form in forms if is_right(case.sample(form()()))])

    def _session(self, nodes: list[Any], feeds: dict[str, Array], constants: dict[str, Array], opset: int = 17) -> Call:
        from onnx import helper, numpy_helper

        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
        graph = helper.make_graph(
            nodes,
            "case",
            [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()],
            [helper.make_empty_tensor_value_info("out")],
            [numpy_helper.from_array(np.asarray(array, order="C"), name) for name, array in constants.items()],
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        session = self._open(model.SerializeToString())
        return lambda: session.run(None, feeds)[0]

    def _open(self, model: bytes) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class Shunter(Contender):
    """Without `resident`, the operands are NumPy's own memory, which is never packed ahead."""

    def __init__(self, threads: int, selector: str, resident: bool = True) -> None:
        import shunter

        self._runtime = shunter.Runtime(backend=selector, threads=threads)
        self._resident = resident
        self.version = shunter.__version__

    def operand(self, array: Array) -> Any:
        return self._runtime.tensor(array, copy=self._resident)

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        import shunter

        tensors = [self._runtime.tensor(array, copy=False) if case.fresh else self.operand(array) for array in inputs]
        if case.op == "model":
            return partial(compile_encoder(self._runtime), *inputs)
        a, b, compiled = tensors[0], tensors[-1], self._runtime.compile
        if case.dtype == "int8":
            return partial(shunter.matmul, a, b, dtype=case.result_dtype)
        return {
            "matmul": lambda: a @ b,
            "search": partial(compiled(lambda a: shunter.topk(a @ b.T, TOP)[1]), a),
            "chain": partial(compiled(lambda a, b, c: shunter.sigmoid(a * b + c) * a - shunter.relu(b)), *tensors),
            "layer": partial(compiled(lambda a: shunter.softmax(shunter.relu(a @ tensors[1] + b))), a),
            "softmax": lambda: shunter.softmax(a),
            "add": lambda: a + b,
            "attention": lambda: shunter.attention(a, tensors[1], b, causal=case.causal),
        }[case.op]

    def settle(self, call: Call) -> None:
        """The tuner gets idle time, as it would between a program's bursts of work."""
        for _ in range(4):
            super().settle(call)
            self._runtime.synchronize()
            for _ in range(16):
                if not self._runtime._engine.tuner.pending:
                    return super().settle(call)
                time.sleep(0.05)


def make_contender(name: str, threads: int) -> Contender:
    """A peer, or a selector with an optional " unpacked" after it."""
    if name in PEERS:
        return {"numpy": Numpy, "torch": Torch, "onnxruntime": OnnxRuntime}[name](threads)
    selector, _, unpacked = name.partition(" ")
    return Shunter(threads, selector, resident=not unpacked)
