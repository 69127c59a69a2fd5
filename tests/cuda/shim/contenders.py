"""The GPU benchmarks' contenders on the shim. Each is made in a process of its own, so nothing is put back."""

import sys
from types import SimpleNamespace

import numpy as np

from benchmarks.gpu_contenders import make_gpu_contender
from shunter._backends.drivers import DRIVERS
from tests.cuda.shim import open_shim
from tests.cuda.shim.machine import Machine


def make_contender_on_the_shim(name, threads):
    if name == "cupy":
        cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None))
        sys.modules["cupy"] = SimpleNamespace(__version__="0", asarray=np.array, asnumpy=np.array, cuda=cuda)
    else:
        DRIVERS.found, DRIVERS.might_have_gpu = open_shim(Machine()).found, True
    return make_gpu_contender(name, threads)
