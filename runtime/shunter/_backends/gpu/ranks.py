"""What the opcodes of the kernels that include shaders/common/ranks.h have in common."""

from shunter._ops.along_axis import ArgCall, TopKCall

_LARGEST_FIRST, _NAN_FIRST = 1, 2


def order_of(call: ArgCall | TopKCall) -> int:
    """To topk, as in a sort, NaN comes after every number. argmax and argmin both give the first NaN."""
    if call.largest:
        return _LARGEST_FIRST | _NAN_FIRST
    return _NAN_FIRST if isinstance(call, ArgCall) else 0
