import numpy as np
import pytest

import shunter

MIB = 1 << 20


def pool_of(rt):
    return rt._engine.hardware.host.pool


def test_results_reuse_freed_blocks():
    with shunter.Runtime(tuning="off") as rt:
        a = rt.ones(MIB)
        assert len({(a + a).numpy().ctypes.data for _ in range(10)}) == 1
        del a
        assert rt.devices()["devices"][0]["memory_used_bytes"] == 0
    assert pool_of(rt).spare_bytes == 0


@pytest.mark.parametrize(
    "work",
    [
        lambda rt: rt.zeros((10**6, 10**6)),
        lambda rt: rt.randn(10**30),
        lambda rt: rt.ones((50_000, 1)) @ rt.ones((1, 50_000)),
        lambda rt: rt.ones((50_000, 1)) + rt.ones(50_000),
        lambda rt: rt.tensor(np.broadcast_to(1.0, (10**6, 10**6))),
        lambda rt: rt.ones((2, 50_000))[np.zeros(50_000, int)],
        lambda rt: [rt.ones(MIB) for _ in range(3)],
    ],
)
def test_work_past_the_limit_is_refused(work):
    with shunter.Runtime(memory_limit="10MiB") as rt:
        with pytest.raises(shunter.LimitError):
            work(rt)
        assert (rt.ones(3) + 1).tolist() == [2, 2, 2]


def test_weights_are_packed_on_second_use_and_again_after_a_write():
    with shunter.Runtime(tuning="off") as rt:
        x, weights = rt.ones((16, 512)), rt.ones((512, 512))
        packed = []
        for step in range(5):
            if step == 3:
                weights[:, 7] = 2
            assert (x @ weights)[3, 7].item() == (512 if step < 3 else 1024)
            rt.synchronize()
            packed.append(pool_of(rt).evictable_bytes > 0)
        assert packed == [False, True, True, False, True]
        del weights
        assert pool_of(rt).evictable_bytes == 0


def test_views_of_one_storage_are_packed_apart_and_within_bounds():
    with shunter.Runtime(tuning="off") as rt:
        weights = np.random.default_rng(0).integers(0, 4, (600, 256)).astype(np.float32)
        x, resident = rt.ones((16, 512)), rt.tensor(weights)
        for start in [*range(20), *range(20)]:
            assert np.array_equal((x @ resident[start : start + 512])[0].numpy(), weights[start : start + 512].sum(0))
            rt.synchronize()
        assert 0 < pool_of(rt).evictable_bytes <= 2.2 * weights.nbytes


def test_packed_forms_and_spare_blocks_go_first():
    with shunter.Runtime(tuning="off", memory_limit="10MiB") as rt:
        x, weights = rt.ones((16, 1024)), rt.ones((1024, 1024))
        x @ weights, x @ weights, rt.synchronize()
        assert pool_of(rt).evictable_bytes >= 4 * MIB
        ballast = rt.ones(MIB)
        for _ in range(3):
            assert ((x @ weights).numpy() == 1024).all()
        assert pool_of(rt).evictable_bytes == 0
        assert pool_of(rt).used_bytes + pool_of(rt).spare_bytes <= 10 * MIB
        assert ballast.sum().item() == MIB
