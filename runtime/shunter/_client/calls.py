"""An op's arguments for the service, with the dtypes that they would have in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shunter._client.bodies import SERVICE_OPTIONS, Payload, payload_by_name
from shunter._dtypes import Array, to_supported
from shunter._execution.operands import array_beside
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes


def call_payload(op: Op, args: Sequence[Any], keywords: Mapping[str, Any], sample: Callable[[str], Array]) -> Payload:
    """`sample` gives an array of a resident tensor's dtype."""
    fields = {name: value for name, value in keywords.items() if name in SERVICE_OPTIONS}
    operands, options = op.bind(args, {name: value for name, value in keywords.items() if name not in fields})
    for option, given, settled in zip(op.options, options, op.settle(options), strict=False):
        fields[option.name] = settled if option.kind == "dtype" else given
    names = op.operand_names(len(operands), options)
    return payload_by_name(list(zip(names, _typed(op, operands, sample), strict=True)), fields)


def _typed(op: Op, operands: Sequence[Any], sample: Callable[[str], Array]) -> list[Array | str]:
    """Numbers and lists take their dtype from the other operands, resident ones too."""
    if not any(type(x) in (*NUMBERS, list, tuple) for x in operands):
        return [x if isinstance(x, str) else np.asarray(x) for x in operands]
    known: list[Any] = [sample(x) if isinstance(x, str) else x for x in operands]
    known = [x if type(x) in NUMBERS else to_supported(array_beside(x, known)) for x in known]
    if any(type(x) in NUMBERS for x in known):
        types: list[Any] = [type(x) if type(x) in NUMBERS else x.dtype for x in known]
        dtypes = number_dtypes(op, *types)
        known = [
            number_array(op, x, dtype) if type(x) in NUMBERS else x for x, dtype in zip(known, dtypes, strict=True)
        ]
    return [x if isinstance(x, str) else array for x, array in zip(operands, known, strict=True)]
