"""A pyopencl program fills a buffer, Shunter runs a pipeline on it, and the program reads the result from its own.

    python examples/opencl_buffer.py

The host may not touch the first buffer, and none of its values reaches the host until the program reads the result.
Needs shunter[opencl] and an OpenCL driver.
"""

import sys

import numpy as np
import pyopencl as cl

import shunter
from shunter.interop import opencl

ROWS, WIDTH, CLASSES = 64, 32, 4
FILL = "__kernel void fill(__global float *x) { x[get_global_id(0)] = (get_global_id(0) * 7 % 23) / 11.0f - 1; }"


def main() -> None:
    # The program's own context, queue, buffers and kernel.
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    features = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.HOST_NO_ACCESS, 4 * ROWS * WIDTH)
    answers = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * ROWS * CLASSES)
    cl.Kernel(cl.Program(context, FILL).build(), "fill")(queue, (ROWS * WIDTH,), None, features).wait()

    rt = shunter.Runtime()
    weights = rt.randn((WIDTH, CLASSES), seed=0)
    classify = rt.compile(lambda x: shunter.softmax(shunter.relu(x @ weights)))
    x = opencl.wrap(rt, features, (ROWS, WIDTH), "float32")
    (device,) = x.location
    with rt.use(device):
        opencl.copy_to(classify(x), answers, queue=queue)

    probabilities = np.empty((ROWS, CLASSES), np.float32)
    cl.enqueue_copy(queue, probabilities, answers)

    rt.print_profile()
    filled = (np.arange(ROWS * WIDTH) * 7 % 23 / 11 - 1).reshape(ROWS, WIDTH)
    expected = np.exp(np.maximum(filled @ weights.numpy(), 0))
    if not np.allclose(probabilities, expected / expected.sum(axis=1, keepdims=True), rtol=0, atol=1e-5):
        sys.exit("The result differs from NumPy's.")
    print("The result agrees with float64 NumPy.")


if __name__ == "__main__":
    main()
