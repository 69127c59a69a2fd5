"""ONNX's operators as functions over our ops. Any other that has a function body is read from that."""

from shunter._onnx.operators import (
    control,
    detection,
    elementwise,
    indexing,
    layers,
    quantized,
    quantized_weights,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    signals,
    windows,
)
from shunter._onnx.operators.table import OPERATORS

__all__ = [
    "OPERATORS",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "quantized",
    "quantized_weights",
    "random",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
    "signals",
    "windows",
]
