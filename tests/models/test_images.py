"""conv and its kin take what PyTorch's do, and give the same."""

import numpy as np
import pytest

import shunter
from shunter._ops import definitions
from tests.conformance import images
from tests.drivers import missing
from tests.models.making import normal

CALLS = [
    ("conv", "conv1d", [(2, 4, 19), (6, 2, 3), (6,)], (2, 1, 3, 2)),
    ("conv", "conv2d", [(4, 9, 8), (5, 4, 3, 2)], (None, 1, "same", (2, 1))),
    ("conv", "conv3d", [(1, 2, 5, 6, 7), (4, 1, 2, 3, 1), (4,)], ((1, 2, 3), (0, 1, 0), 1, 2)),
    ("conv_transpose", "conv_transpose1d", [(2, 4, 9), (4, 3, 5), (6,)], (3, 2, 1, 2, 2)),
    ("conv_transpose", "conv_transpose2d", [(1, 3, 4, 5), (3, 2, 3, 3)], (None, 2, 1, (1, 0))),
    ("max_pool", "max_pool2d", [(2, 3, 9, 8)], (3, 2, 1, 1, True)),
    ("max_pool", "max_pool1d", [(2, 3, 9)], (2,)),
    ("avg_pool", "avg_pool3d", [(1, 2, 5, 6, 7)], ((2, 3, 2), 2, 1)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("ours", "theirs", "shapes", "options"), CALLS)
def test_as_pytorch(ours, theirs, shapes, options):
    try:
        import torch
    except ImportError:
        missing("torch", "PyTorch")
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    wanted = getattr(torch.nn.functional, theirs)(*map(torch.from_numpy, arrays), *options).numpy()
    np.testing.assert_allclose(getattr(shunter, ours)(*arrays, *options).numpy(), wanted, atol=1e-5, strict=True)
    if arrays[0].ndim == arrays[-1].ndim or len(arrays) == 3:
        np.testing.assert_allclose(getattr(images, ours)(*arrays, *options).values, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: shunter.conv(normal(1, 3, 8), normal(4, 2, 3)), "conv: x has 3 channels, the weight is 4x2x3"),
        (lambda: shunter.conv(normal(1, 3, 2), normal(4, 3, 3)), "conv: a window spans a vector of 3"),
        (lambda: shunter.conv(normal(8), normal(4, 3, 3)), "conv: x is a vector of 8"),
        (
            lambda: shunter.conv(normal(1, 3, 8), normal(4, 3, 3), normal(3)),
            "bias is a vector of 3, and must be a vector of 4",
        ),
        (lambda: shunter.conv(normal(1, 3, 8), normal(4, 3, 3), stride=0), "stride is a number from 1"),
        (lambda: shunter.conv(normal(1, 3, 8), normal(4, 3, 3), padding=-1), "padding must be from 0"),
        (lambda: shunter.conv(normal(1, 3, 8), normal(4, 3, 3), padding="full"), "valid, same or same_lower"),
        (lambda: shunter.max_pool(normal(1, 3, 8, 8), (2, 2), (1, 1, 1)), "one for each of the image's 2 axes"),
    ],
)
def test_a_wrong_call_says_why(call, words):
    with pytest.raises(shunter.ShunterError, match=words):
        call()


@pytest.mark.parametrize("band_bytes", [700, 5000])
def test_a_card_takes_the_windows_in_bands_that_share_their_room(monkeypatch, band_bytes):
    monkeypatch.setattr(definitions, "_LARGEST_BAND_BYTES", band_bytes)
    x, weight = normal(2, 4, 9, 7 + band_bytes % 3), normal(6, 2, 3, 3)
    with shunter.Runtime(tuning="frozen") as rt:
        if "opencl:0/tiled" not in rt.backends():
            missing("opencl", "a device")
        with rt.use("opencl"):
            result = shunter.conv(rt.tensor(x), weight, padding=1, groups=2)
        assert not images.conv(x, weight, padding=1, groups=2).fault_in(result.numpy())
