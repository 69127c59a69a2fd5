"""Branches and loops that depend on values, as functions that work eagerly and in a trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from shunter._dtypes import shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.apply import apply_on, engine_of
from shunter._execution.copying import dense_copy
from shunter._execution.operands import to_operands
from shunter._execution.recording import recorder
from shunter._native import Handle
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import FULL
from shunter._pipeline.trees import mapped
from shunter._runtime import default_runtime


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """What one of the two functions returns, as new tensors. Only that one runs, in a compiled function too."""
    _require_functions("cond", if_true=if_true, if_false=if_false)
    if not ((trace := recorder.get()) and _is_computed(condition)):
        return _new_tensors((if_true if _holds("cond", condition) else if_false)())
    from shunter._pipeline.traced_control import as_a_block, record_cond

    if_true, if_false = as_a_block("cond: if_true", if_true), as_a_block("cond: if_false", if_false)
    forms: list[Any] = []

    def branch(function: Callable[[], Any]) -> Sequence[Any]:
        form, tensors = _apart(function())
        if forms and form != forms[0]:
            raise ArgumentError(f"cond: if_true returns {forms[0]}, but if_false returns {form}")
        forms.append(form)
        return tensors

    results = record_cond(cast(Any, trace), _tensor(condition), lambda: branch(if_true), lambda: branch(if_false))
    return _together(forms[0], results)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while condition(state): state = body(state)`, and then the state, as new tensors."""
    _require_functions("while_loop", condition=condition, body=body)
    form, tensors = _apart(state)

    def turn(present: Sequence[Any]) -> Sequence[Any]:
        new_form, results = _apart(body(_together(form, present)))
        if new_form != form:
            raise ArgumentError(f"while_loop: the state is {form}, but body returns {new_form}")
        return results

    if trace := recorder.get():
        from shunter._pipeline.traced_control import as_a_block, record_while_loop

        condition, body = as_a_block("while_loop: condition", condition), as_a_block("while_loop: body", body)
        tensors = record_while_loop(
            cast(Any, trace), lambda now: _tensor(condition(_together(form, now))), turn, tensors
        )
        return _together(form, tensors)
    tensors = list(map(_copy, tensors))
    while _holds("while_loop", condition(_together(form, tensors))):
        tensors = [old if new is old else _copy(new) for old, new in zip(tensors, turn(tensors), strict=True)]
    return _together(form, tensors)


def _require_functions(name: str, **given: object) -> None:
    for parameter, x in given.items():
        if not callable(x):
            raise ArgumentError(f"{name}: {parameter} must be a function, not a {type(x).__name__}; use a lambda")


def _is_computed(condition: Any) -> bool:
    return not isinstance(condition, bool | int | float | np.generic)


def _holds(name: str, condition: Any) -> bool:
    if _is_computed(condition) and (condition := _tensor(condition)).size != 1:
        raise ShapeError(f"{name}: the condition is {shape_text(condition.shape)}, and must have a single element")
    return bool(condition)


def _tensor(x: Any) -> Any:
    if isinstance(x, Handle):
        return x
    engine, trace = engine_of((), lambda: default_runtime()._engine), recorder.get()
    if isinstance(x, int | float | np.generic) or (trace and trace.is_a_size(x)):
        return apply_on(engine, FULL, (), ((), x, None))
    return trace.as_input(x) if trace else to_operands(engine, ASTYPE, (x,))[0]


def _copy(x: Any) -> Any:
    copy = dense_copy(x._engine, x)
    copy._role = "array" if copy.ndim else "result"
    return copy


class _Place:
    """Of a tensor among tuples, lists and dicts."""

    def __repr__(self) -> str:
        return "tensor"


_PLACE = _Place()


def _apart(tree: Any) -> tuple[Any, Sequence[Any]]:
    """Its form, and its tensors. Arrays and numbers become tensors too."""
    tensors: list[Any] = []

    def leaf(x: Any) -> Any:
        if x is None:
            return None
        tensors.append(_tensor(x))
        return _PLACE

    return mapped(_in_key_order(tree), leaf), tensors


def _in_key_order(tree: Any) -> Any:
    """Two dicts with the same keys must list their tensors alike."""
    if type(tree) is dict:
        return {key: _in_key_order(tree[key]) for key in sorted(tree, key=repr)}
    return type(tree)(map(_in_key_order, tree)) if type(tree) in (list, tuple) else tree


def _together(form: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return mapped(form, lambda leaf: next(remaining) if leaf is _PLACE else leaf)


def _new_tensors(tree: Any) -> Any:
    form, tensors = _apart(tree)
    return _together(form, list(map(_copy, tensors)))
