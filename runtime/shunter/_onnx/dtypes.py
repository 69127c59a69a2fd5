"""ONNX's element types as our dtypes."""

from onnx import TensorProto, helper

from shunter._dtypes import DTYPES, FLOAT32, INT8, UINT8, DType
from shunter._errors import DTypeError

NUMBERS = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
# bfloat16 is held and computed as float32, which has all of its values.
_DTYPES: dict[int, DType] = {number: dtype for dtype, number in NUMBERS.items()} | {TensorProto.BFLOAT16: FLOAT32}
# Only the weights that a model dequantizes may have these.
FOUR_BITS: dict[int, DType] = {TensorProto.INT4: INT8, TensorProto.UINT4: UINT8}


def dtype_of(number: int) -> DType:
    if number not in _DTYPES:
        name = TensorProto.DataType.Name(number) if number in TensorProto.DataType.values() else number
        raise DTypeError(
            f"the element type {name} is not supported; tensors hold bools, integers or floats of 8 to 64 bits"
        )
    return _DTYPES[number]
