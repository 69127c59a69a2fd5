"""Small JSON requests that differ from an earlier one only in their tensors' numbers.

Reading a request's fields, checking them and choosing dtypes costs far more than a small op. So that is done once, the
ordinary way, and what came of it is kept. Anything unusual, and any number that does not fit, goes the ordinary way.
"""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shunter import _text
from shunter._dtypes import DTYPES, MAX_RANK
from shunter._formats import MEDIA_TYPES, TextTensor
from shunter._layout import Layout
from shunter._ops.base import Op
from shunter._ops.views import View
from shunter.serving.calls import prepare, run_op
from shunter_service.http.answers import Answer
from shunter_service.http.exchange import Exchange, Service
from shunter_service.http.running import with_timings

_MOST_BODY_BYTES = 1 << 15
_MOST_MEMBERS = 16
_MOST_OTHER_BYTES = 64  # of a member that is not a list
_MOST_RESULT_BYTES = 1 << 14
_MOST_SECONDS = 1e-4
_MOST_REPEATS = 256
_LIST, _OBJECT = b"[{"
_JSON = MEDIA_TYPES["json"]


@dataclass(slots=True)
class Outline:
    """`key` is all of a request but the numbers in its `lists`, which go by their quoted names."""

    key: Hashable
    lists: dict[bytes, memoryview]


def outline_of(exchange: Exchange, op: Op, data: memoryview) -> Outline | None:
    if not 0 < len(data) <= _MOST_BODY_BYTES or data[0] != _OBJECT:
        return None
    text, lists, header = bytes(data), {}, exchange.headers.get
    key = [op, exchange.scope["query_string"], header(b"accept"), header(b"content-type"), header(b"content-encoding")]
    try:
        members = _text.json_members(data, _MOST_MEMBERS)
        for name_start, name_end, start, end in members:
            if text[start] == _LIST:
                name = text[name_start:name_end]
                values = lists[name] = data[start:end]
                sizes, kinds = _text.json_measure(values, MAX_RANK)
                key.append((name, kinds, *sizes))
            elif end - name_start <= _MOST_OTHER_BYTES:
                key.append(text[name_start:end])
            else:
                return None
    except _text.Fault:
        return None
    return Outline(tuple(key), lists) if len(members) < _MOST_MEMBERS else None


@dataclass(frozen=True, slots=True)
class Repeat:
    op: Op
    options: tuple[Any, ...]
    operands: tuple[tuple[bytes, Layout, int, bool], ...]  # quoted name, layout, dtype's number, whether all integers
    result_dtypes: tuple[int, ...]
    template: bytes

    def answer(self, exchange: Exchange, outline: Outline) -> Answer | None:
        runtime, operands = exchange.service.runtime, []
        engine = runtime._engine
        try:
            for name, layout, dtype, exact in self.operands:
                array = np.empty(layout.shape, layout.dtype)
                _text.json_fill(outline.lists[name], array, dtype, exact)
                operands.append(engine.borrow(array, layout))
        except _text.Fault:
            return None
        exchange.stopwatch.lap("decode")
        results = run_op(runtime, self.op, tuple(operands), self.options)
        exchange.stopwatch.lap("compute")
        printed = []
        for result, dtype in zip(results, self.result_dtypes, strict=True):
            values = np.ascontiguousarray(engine.memory.read(result))  # A convolution has its channels last.
            printed.append(_text.print_json(values, dtype, 0, values.shape))
        backend, ticks = str(results[0]._backend), results[0]._ticks
        text = self.template % (*printed, backend.encode(), ticks, engine.clock.seconds(ticks))
        return with_timings(exchange, Answer((text,), _JSON), backend)


def learn(service: Service, outline: Outline, op: Op, given: Mapping[str, Any], parsed: Mapping[str, Any]) -> None:
    """From a request that has no options but the op's own, and that accepts JSON."""
    tensors = {f'"{name}"'.encode() for name, value in given.items() if isinstance(value, TextTensor)}
    if isinstance(op, View) or tensors != outline.lists.keys():
        return
    call = prepare(service.runtime, op, parsed)
    names = call.op.operand_names(len(call.operands), call.options)
    quoted = [f'"{name}"'.encode() for name in names]
    layouts = [x._layout for x in call.operands]
    is_small = call.peak_bytes <= _MOST_RESULT_BYTES and call.seconds <= _MOST_SECONDS
    if not is_small or tensors != set(quoted) or not all(x.size and x.rank for x in (*layouts, *call.outputs)):
        return
    operands = tuple(
        (member, layout, DTYPES.index(layout.dtype), given[name].all_integers)
        for name, member, layout in zip(names, quoted, layouts, strict=True)
    )
    first = call.outputs[0]
    fields = [f'"{name}": %b' for name in op.results]
    fields += [f'"shape": {json.dumps(first.shape)}', f'"dtype": "{first.dtype.name}"']
    template = "{" + ", ".join([*fields, '"backend": "%b", "cycles": %d, "seconds": %a']) + "}\n"
    if len(service.repeats) >= _MOST_REPEATS:
        service.repeats.clear()
    dtypes = tuple(DTYPES.index(x.dtype) for x in call.outputs)
    service.repeats[outline.key] = Repeat(call.op, call.options, operands, dtypes, template.encode())
