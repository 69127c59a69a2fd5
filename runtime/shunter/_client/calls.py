"""An op's arguments for the service, with the dtypes that they would have in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shunter._client.bodies import SERVICE_OPTIONS, Payload, TypedText, payload_by_name
from shunter._dtypes import Array, aligned, is_widened, to_supported
from shunter._execution.python_data import (
    PYTHON_DATA,
    dtypes_named,
    escapes_widening,
    tensor_dtypes,
    to_array,
    with_lists_read,
)
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.composites.contraction import einsum
from shunter._ops.composites.creation import linspace, linspace_dtype
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes


def call_payload(op: Op, args: Sequence[Any], keywords: Mapping[str, Any], sample: Callable[[str], Array]) -> Payload:
    """`sample` gives an array of a resident tensor's dtype."""
    fields = {name: value for name, value in keywords.items() if name in SERVICE_OPTIONS}
    if op is einsum and args and isinstance(args[0], str):  # Its function has them the other way round.
        args = list(args[1:]), args[0]
    operands, options = op.bind(args, {name: value for name, value in keywords.items() if name not in fields})
    if op is linspace:
        options = (*options[:-1], linspace_dtype(operands, options[-1]))
    op, options = op.narrowed(options)
    for option, given, settled in zip(op.options, options, op.settle(options), strict=False):
        means_none = given is None and option.default is not None  # Left out, it would be the default.
        fields[option.name] = "null" if means_none else settled if option.kind == "dtype" else given
    names = op.operand_names(len(operands), options)
    typed = _typed(op, operands, options, sample)
    # The service widens a file unless input_dtype names its dtype. That serves the largest, and the rest go as text.
    at_risk = [x for x in typed if not isinstance(x, str) and is_widened(x.dtype)]
    if at_risk:
        fields["input_dtype"] = max(at_risk, key=lambda x: x.nbytes).dtype
    as_text = {id(x) for x in at_risk if x.dtype != fields["input_dtype"]}
    sent = [TypedText(x) if id(x) in as_text and not isinstance(x, str) else x for x in typed]
    return payload_by_name(list(zip(names, sent, strict=True)), fields)


def _typed(
    op: Op, operands: Sequence[Any], options: tuple[Any, ...], sample: Callable[[str], Array]
) -> list[Array | str]:
    """Numbers and lists take their dtype from the other operands, resident ones too."""
    known: list[Any] = [x if isinstance(x, str) or type(x) in PYTHON_DATA else to_array(x) for x in operands]
    arrays = [at for at, x in enumerate(known) if isinstance(x, np.ndarray) and not isinstance(operands[at], Handle)]
    named = []
    if any(is_widened(known[at].dtype) for at in arrays):
        pairs = zip(operands, tensor_dtypes(operands), strict=True)
        named = dtypes_named(op, [sample(x).dtype if isinstance(x, str) else dtype for x, dtype in pairs], options)
    for at in arrays:
        escapes = escapes_widening(type(operands[at]), named)
        known[at] = aligned(known[at]) if escapes else to_supported(known[at])
    if not any(type(x) in PYTHON_DATA for x in known):
        return known
    known = with_lists_read(op, [sample(x) if isinstance(x, str) else x for x in known], options)
    if any(type(x) in NUMBERS for x in known):
        types: list[Any] = [type(x) if type(x) in NUMBERS else x.dtype for x in known]
        dtypes = number_dtypes(op, *types)
        known = [
            number_array(op, x, dtype) if type(x) in NUMBERS else x for x, dtype in zip(known, dtypes, strict=True)
        ]
    return [x if isinstance(x, str) else array for x, array in zip(operands, known, strict=True)]
