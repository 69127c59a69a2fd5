"""The plan for a few rows against a quantized matrix. More rows run the op's definition, on the matmul kernels."""

from shunter._backends.gpu.chain import Chain, map_chain
from shunter._backends.gpu.elementwise import dense_copy, reshape_or_copy
from shunter._backends.gpu.plan import Plan, Task
from shunter._backends.planning import Operand
from shunter._dtypes import DTYPES, FLOAT32, FLOAT64
from shunter._layout import dense_strides
from shunter._ops.base import Call
from shunter._ops.fused import GroupCall
from shunter._ops.quantized import PANEL, QuantizedCall

_MOST_ROWS = 16  # Each reads the matrix again, from the cache.
_LOOP_ITERATIONS_FOR_EACH_TERM = 6  # at most, if nothing is unrolled


def has_few_rows(plan: Plan, call: QuantizedCall) -> bool:
    x, *parts, _ = plan.operands
    longest = plan.group_size // PANEL * (plan.info.longest_loop // _LOOP_ITERATIONS_FOR_EACH_TERM)
    are_bindable = plan.can_bind(x, 1) and all(plan.can_bind(each, 2) for each in parts)
    return 0 < call.rows <= _MOST_ROWS and call.form.rows > 0 and 0 < call.form.width <= longest and are_bindable


def plan_quantized(plan: Plan, call: Call) -> None:
    """Of the product alone, or with elementwise ops."""
    core = call.core
    assert isinstance(core, QuantizedCall)
    (x, *parts), (*extras, out) = plan.operands[: len(core.inputs)], plan.operands[len(core.inputs) :]
    form, rows = core.form, core.rows
    x = reshape_or_copy(plan, dense_copy(plan, x, FLOAT32) if x.dtype == FLOAT64 else x, (rows, form.width))
    parts = [_dense(plan, each) for each in parts]
    c, (whole, rest) = out.densely((rows, form.rows)), divmod(form.rows, PANEL)
    for first, panels, lanes in ((0, whole, PANEL), (whole, 1, rest)):
        if panels and lanes:
            own = [_for_each_row(each.part(0, first, panels), rows) for each in parts]
            strides = PANEL * FLOAT32.itemsize, *c.strides
            target = c.part(1, first * PANEL, lanes).seen_as((panels, rows, lanes), strides)
            _multiply(plan, core, [x.broadcast_to((panels, *x.shape)), *own], target)
    if isinstance(call, GroupCall):
        map_chain(plan, Chain.of(call, [out, *extras]), out)


def _dense(plan: Plan, x: Operand) -> Operand:
    return x if x.strides == dense_strides(x.shape, x.dtype.itemsize) else dense_copy(plan, x, x.dtype)


def _for_each_row(panels: Operand, rows: int) -> Operand:
    count, length, _ = panels.shape
    return panels.seen_as((count, rows, length * PANEL), (panels.strides[0], 0, panels.dtype.itemsize))


def _multiply(plan: Plan, call: QuantizedCall, inputs: list[Operand], out: Operand) -> None:
    x, _, *scales = inputs
    constants = {"TERM_BITS": call.form.bits, "HAS_ZEROS": int(call.form.has_zeros), "KNOWN_X": DTYPES.index(x.dtype)}
    if scales:
        constants["KNOWN_SCALES"] = DTYPES.index(scales[0].dtype)
    plan.add(
        Task(
            "quantized_matvec",
            FLOAT32,
            [*inputs, *[None] * (3 - len(inputs)), out],
            groups=lambda shape: shape[0] * shape[1] * shape[2],
            arguments=lambda starts: (min(call.form.group, call.form.width), out.shape[-1]),
            constants=constants,
            own_axes=3,
            uncut_axes=1,
            call=call,
        )
    )
