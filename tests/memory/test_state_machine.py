"""Any sequence of writes, views, moves, evictions and ops over three devices agrees with NumPy."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

import shunter
from shunter._memory.copies import copy_on
from tests.simulated import Machine

SIDE = 8
devices = st.sampled_from(["cpu", "cuda:0", "vulkan:0"])
selectors = devices | st.just("auto")
numbers = st.integers(-9, 9)
VIEWS = [lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: x[...]]
PLACES = [3, (2, 5), (slice(None), 0), slice(1, None, 3), [0, 7], ...]


class Tensors(RuleBasedStateMachine):
    """Each pair is a tensor and the array that it should equal. Integers wrap alike, so equality is exact."""

    pairs = Bundle("pairs")

    def __init__(self):
        super().__init__()
        machine = Machine()
        # Room for a few tensors only, so that allocation evicts too.
        self.cards = [machine.add(api, memory=size, lazy=True) for api, size in (("cuda", 1536), ("vulkan", 1024))]
        self.rt, self.all, self.snapshots = machine.runtime(), [], []

    def keep(self, tensor, array):
        self.all.append((tensor, array))
        return tensor, array

    @initialize(target=pairs)
    def first(self):
        return self.new(0, True)

    @rule(target=pairs, seed=st.integers(0, 3), copy=st.booleans())
    def new(self, seed, copy):
        array = np.random.default_rng(seed).integers(-9, 9, (SIDE, SIDE), np.int32)
        return self.keep(self.rt.tensor(array.copy(), copy=copy), array)

    @rule(target=pairs, pair=pairs, view=st.sampled_from(VIEWS))
    def view(self, pair, view):
        return self.keep(*map(view, pair))

    @rule(pair=pairs, place=st.sampled_from(PLACES), value=numbers)
    def write(self, pair, place, value):
        pair[0][place] = pair[1][place] = value
        assert len(pair[0].location) == 1

    @rule(to=pairs, source=pairs, place=st.sampled_from(PLACES))
    def assign(self, to, source, place):
        to[0][place], to[1][place] = source[0][place], source[1][place].copy()

    @rule(pair=pairs, device=devices)
    def move(self, pair, device):
        if not pair[0]._storage.shared:
            assert device in pair[0].to(device).location

    @rule(pair=pairs, card=st.integers(0, 1))
    def evict(self, pair, card):
        storage, device = pair[0]._storage, self.cards[card]
        if copy_on(storage, device):
            self.rt._engine.memory.evict(storage, device)
        assert device.id not in pair[0].location

    @rule(
        target=pairs, op=st.sampled_from(["add", "matmul"]), a=pairs, b=pairs, out=st.none() | pairs, selector=selectors
    )
    def compute(self, op, a, b, out, selector):
        expected = getattr(np, op)(a[1], b[1])
        with self.rt.use(selector):
            result = getattr(shunter, op)(a[0], b[0], out=out and out[0])
        if out:
            out[1][...] = expected
        return out or self.keep(result, expected)

    @rule(pair=pairs)
    def read(self, pair):
        self.snapshots.append((pair[0].numpy(), pair[1].copy()))

    @invariant()
    def snapshots_never_change_and_memory_is_bounded(self):
        assert all(np.array_equal(*snapshot) for snapshot in self.snapshots)
        assert all(device.card.used_bytes <= device.card.limit_bytes for device in self.cards)

    def teardown(self):
        assert all(np.array_equal(tensor.numpy(), array) for tensor, array in self.all)
        self.rt.close()


Tensors.TestCase.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=40)
TestTensors = Tensors.TestCase
