"""The CPU's own forms against the plain operators."""

import numpy as np
import pytest
from mindspore import nn, ops

from mindone_opensora.backend.cpu import spare_cores
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.backend.kernels.checks import _Both, _Call, relative_gap
from mindone_opensora.backend.kernels.winograd import Winograd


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
