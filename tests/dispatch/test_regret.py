"""`auto` against the best possible placement of a mixed workload, found in hindsight by dynamic programming."""

from collections import namedtuple

import numpy as np

import shunter
from shunter._layout import dense
from shunter._ops import OPS
from tests.simulated import GPU_SPEED, HOST_SPEED, LINK, Machine

# An operand is a name; one that no step makes starts on the host, and its name ends in its shape.
Step = namedtuple("Step", "op operands out read")


def one_offs(op, shapes, count):
    return [Step(op, [(i, place, shape) for place, shape in enumerate(shapes)], ("out", i), True) for i in range(count)]


def loop(count, rows, *layers):
    """Each round takes new input through the same weights, with a relu between layers and a softmax at the end."""
    steps = []
    for i in range(count):
        x = (i, (rows, layers[0][0]))
        for depth, shape in enumerate(layers):
            last = depth == len(layers) - 1
            steps.append(Step("matmul", [x, ("weights", depth, shape)], ("product", i, depth), False))
            steps.append(Step("softmax" if last else "relu", [steps[-1].out], x := ("layer", i, depth), last))
    return steps


WORKLOAD = [
    one_offs("matmul", [(64, 64)] * 2, 200),
    one_offs("matmul", [(512, 512)] * 2, 20),
    one_offs("matmul", [(2048, 2048)] * 2, 4),
    one_offs("add", [(1000,)] * 2, 200),
    one_offs("add", [(1 << 21,)] * 2, 10),
    one_offs("softmax", [(1024, 1024)], 10),
    loop(200, 1, (384, 30_000)),
    loop(2, 1, (384, 30_000)),
    loop(100, 32, (768, 3072), (3072, 768)),
    loop(100, 1, (64, 128), (128, 10)),
    loop(5, 1024, (1024, 1024), (1024, 1024)),
]


def last_uses(steps):
    return {name: number for number, step in enumerate(steps) for name in step.operands}


def best_seconds(steps):
    layouts, last = {}, last_uses(steps)
    costs = {frozenset(): 0.0}  # by the (name, device) pairs that are current, of tensors that are met and still needed
    for number, step in enumerate(steps):
        new = {name for name in step.operands if name not in layouts}
        layouts |= {name: dense(np.dtype("float32"), name[-1]) for name in new}
        op = OPS[step.op]
        call = op.describe(
            tuple(layouts[name] for name in step.operands), tuple(option.default for option in op.options)
        )
        layouts[step.out] = call.outputs[0]
        following = {}
        for state, so_far in costs.items():
            current = state | {(name, "cpu") for name in new}
            for device, speed in (("cpu", HOST_SPEED), ("gpu", GPU_SPEED)):
                moved = [name for name in step.operands if (name, device) not in current]
                moved += [step.out] * (step.read and device == "gpu")
                seconds = so_far + speed.seconds(call) + sum(LINK.seconds_for(layouts[name].nbytes) for name in moved)
                after = current | {(name, device) for name in (*step.operands, step.out)}
                after = frozenset(pair for pair in after if last.get(pair[0], -1) > number)
                following[after] = min(seconds, following.get(after, seconds))
        costs = following
    return min(costs.values())


def taken_seconds(**options):
    machine = Machine(computes=False)
    machine.add()
    rt = machine.runtime(**options)
    for steps in WORKLOAD:
        tensors, last = {}, last_uses(steps)
        for number, step in enumerate(steps):
            tensors |= {name: rt.zeros(name[-1]) for name in step.operands if name not in tensors}
            tensors[step.out] = getattr(shunter, step.op)(*(tensors[name] for name in step.operands))
            if step.read:
                tensors[step.out].numpy()
            tensors = {name: tensor for name, tensor in tensors.items() if last.get(name, -1) > number}
    return machine.seconds


def test_regret_is_at_most_a_twentieth():
    best = sum(map(best_seconds, WORKLOAD))
    auto, threshold = (taken_seconds(tuning=tuning) / best - 1 for tuning in ("frozen", "off"))
    print(f"\nregret: auto {auto:.1%}, the fixed threshold {threshold:.1%}; the best takes {best * 1e3:.0f} ms")
    assert -1e-9 <= auto <= 0.05
    assert auto < threshold
