"""The attributes that say where a convolution's or a pooling's windows lie."""

from typing import Any

from shunter._onnx.operators.table import Ints, chosen


def placing(strides: Ints = (), dilations: Ints = (), pads: Ints = (), auto_pad: str = "NOTSET") -> dict[str, Any]:
    """As the options of our ops."""
    pairs = tuple(width for pair in zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True) for width in pair)
    paddings = {"NOTSET": pairs or 0, "": pairs or 0, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    return {"stride": strides or 1, "padding": chosen("auto_pad", auto_pad, paddings), "dilation": dilations or 1}
