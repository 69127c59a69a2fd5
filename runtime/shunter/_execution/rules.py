"""An eager op's rule: the op on operands of certain dtypes and ranks, whatever their sizes, as a native sequence.

It is made after the first such call, by running the op's own shape rule on names. See native/python/rules.h.
"""

from typing import Any, NamedTuple

import numpy as np

from shunter._execution.families import Families
from shunter._execution.sequences import Variables, any_layout, guards_for_dense, write_sequence
from shunter._layout import Layout, dense
from shunter._native import Handle, KernelSequence, Launcher
from shunter._ops.base import Op
from shunter._ops.numbers import number_dtypes
from shunter._ops.views import INDEX, REST, Reshape, View
from shunter._scheduling import Node, Value
from shunter._sizes import Case, assume, named

MOST_OPERANDS = 16  # of a call that can have a rule, as in native/python/rules.cpp


class GeneralCall(NamedTuple):
    """An eager call with a name for each size. `values` are the names' in the call itself."""

    inputs: tuple[Layout, ...]
    options: tuple[Any, ...]
    dtypes: list[Any]
    variables: Variables
    values: dict[str, int]

    @classmethod
    def of(cls, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...]) -> "GeneralCall":
        """Its operands are tensors and Python numbers."""
        tensors = {position: x._layout for position, x in enumerate(operands) if isinstance(x, Handle)}
        types: list[Any] = [tensors[at].dtype if at in tensors else type(x) for at, x in enumerate(operands)]
        dtypes = types if len(tensors) == len(operands) else list(number_dtypes(op, *types))
        inputs = tuple(
            any_layout(at, tensors[at].dtype, tensors[at].rank) if at in tensors else dense(dtypes[at], ())
            for at in range(len(operands))
        )
        names, in_options = [str(size) for x in inputs for size in (*x.shape, *x.strides)], dict[str, int]()
        general = tuple(with_names(x, in_options) if op.size_options >> at & 1 else x for at, x in enumerate(options))
        sizes = (size for x in tensors.values() for size in (*x.shape, *x.strides))
        values = dict(zip(names, sizes, strict=True)) | in_options
        return cls(inputs, general, dtypes, Variables(list(tensors), list(values)), values)


def add_rule(
    launcher: Launcher, families: Families, selector: str, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...]
) -> None:
    """For a call that has just succeeded."""
    inputs, general, dtypes, variables, _ = GeneralCall.of(op, operands, options)
    with Case().entered() as case:
        if op.name == "squeeze" and options[0] is None:  # whose result's rank depends on the sizes
            sequence = None
        elif isinstance(op, View):
            sequence = _view(op, inputs[0], op.settle(general), variables, case)
        else:
            node, sequence = node_of(op, inputs, op.settle(general)), None
            if family := families.find(node.call, selector, planned=False):
                sequence = write_sequence([(node, family)], range(len(inputs)), node.results, variables, case.guards)
    launcher.add_rule(op, operands, options, op.size_options, sequence, dtypes)


def with_names(option: Any, values: dict[str, int]) -> Any:
    """With a new name for each integer but -1. A name is never negative, so the sign is part of the rule."""
    if isinstance(option, list | tuple):
        return tuple(with_names(item, values) for item in option)
    if isinstance(option, slice):
        return slice(*with_names((option.start, option.stop, option.step), values))
    if not isinstance(option, int | np.integer) or not -(2**63) <= option < 2**63:
        return option
    if option == -1:
        return -1
    name = f"option {len(values)}"
    values[name] = int(option if option >= 0 else -2 - option)
    return named(name) if option >= 0 else -2 - named(name)


def node_of(op: Op, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Node:
    """Its operands are the first buffers."""
    call = op.describe(inputs, options)
    values = tuple(Value(buffer, layout) for buffer, layout in enumerate(inputs))
    if op.writes:
        return Node(call, options, values[1:], (), None, (), values[0])
    return Node(call, options, values, tuple(range(len(inputs), len(inputs) + len(call.outputs))), None, ())


def _view(op: View, x: Layout, options: tuple[Any, ...], variables: Variables, case: Case) -> KernelSequence | None:
    if isinstance(op, Reshape):  # Whether any other layout has this view depends on its sizes, so Python says.
        for guard in guards_for_dense(x):
            assume(guard)
        x = dense(x.dtype, x.shape)
    seen = op.view(x, options)
    assert seen
    # What has no axes may be a value of its own, like NumPy's scalars. Native code knows only an index's element.
    is_element = op is INDEX and REST not in options[0]
    if not x.rank or not (seen[0].rank or is_element):
        return None
    return write_sequence([], [0], [Value(0, *seen)], variables, case.guards)
