"""The CPU's own forms against the plain operators."""

import os
import subprocess
import sys

import numpy as np
import pytest
from mindspore import nn, ops

from mindone_opensora.backend.cpu import spare_cores
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.backend.kernels.checks import _Both, _Call, relative_gap
from mindone_opensora.backend.kernels.winograd import Winograd

WITH_SPARE_CORES = """
import os, sys, time, zlib

import numpy as np
from mindspore import ops

from mindone_opensora.backend import cpu, device
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.backend.kernels.checks import _Call
from mindone_opensora.config.schema import RuntimeConfig

spare, rng = int(sys.argv[1]), np.random.default_rng(0)
cpu.spare_cores = lambda *_: spare
device.start(RuntimeConfig(device_target="CPU"))
Graph(_Call(ops.Neg()), [Field("x", "float32", ("N",))])({"x": np.ones(1)})  # which starts the threads
while min(len(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")) > spare:
    time.sleep(0.1)
fields = [Field("x", "float32", ("N", 16, "H", "W")), Field("weight", "float32", (16, 16, 3, 3))]
halve = Graph(_Call(ops.Conv2D(16, 3, pad_mode="pad", pad=(0, 1, 0, 1), stride=2)), fields)
y = halve({"x": rng.standard_normal((9, 16, 8, 12)), "weight": rng.standard_normal((16, 16, 3, 3))})
print(zlib.crc32(to_array(y).tobytes()))
"""


@pytest.mark.usefixtures("graph_mode")
def test_winograd_equals_the_convolution_and_its_gradients_at_any_height():
    fields = [Field("x", "float32", ("B", 3, "H", "W")), Field("weight", "float32", (5, 3, 3, 3))]
    plain: nn.Cell = _Call(ops.Conv2D(5, 3, pad_mode="pad", pad=1))
    graphs, rng = [Graph(_Both(cell), fields) for cell in (Winograd(5), plain)], np.random.default_rng(0)
    for batch, height, width in ((1, 8, 6), (2, 1, 1), (2, 6, 5), (3, 7, 2), (1, 9, 4)):
        inputs = {"x": rng.standard_normal((batch, 3, height, width)), "weight": rng.standard_normal((5, 3, 3, 3))}
        for ours, right in zip(*(graph(inputs) for graph in graphs), strict=True):
            assert relative_gap(to_array(ours), to_array(right)) < 2e-5


@pytest.mark.parametrize(("cores", "others", "spare"), [(2, 0.2, 2), (2, 0.95, 1), (2, 2.0, 1), (16, 2.1, 14)])
def test_threads_leave_the_cores_that_others_use(cores, others, spare):
    assert spare_cores(cores, others) == spare


@pytest.mark.slow
def test_a_busy_host_changes_no_bit_of_a_convolution():
    def checksum(spare):
        command = [sys.executable, "-c", WITH_SPARE_CORES, str(spare)]
        return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.split()[-1])

    assert checksum(1) == checksum(len(os.sched_getaffinity(0)))
