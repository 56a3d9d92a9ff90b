import numpy as np
import pytest
from mindspore import Tensor, nn

from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.families.opensora.stdit3 import STDiT3, STDiT3Config
from mindone_opensora.layers.embeddings import Rotary, Sinusoid, SpatialPositions, rotate
from mindone_opensora.modeling import loading
from mindone_opensora.weights.store import Weights
from tests.parity.networks import inputs_of, network_of
from tests.reference_cases import assert_close, each_case

pytestmark = pytest.mark.usefixtures("graph_mode")
ARGUMENTS = ("x", "timestep", "y", "mask", "x_mask", "fps", "height", "width")


@each_case("stdit3", "stdit3_forward")
def test_forward(case):
    model = network_of(case, STDiT3Config, STDiT3)
    assert_close(model(**inputs_of(case, *ARGUMENTS)), case.tensors["out.output"])


@pytest.mark.long
@each_case("stdit3", "stdit3_forward_full")
def test_forward_with_and_without_frame_mask(case):
    model = network_of(case, STDiT3Config, STDiT3)
    inputs = inputs_of(case, *ARGUMENTS)
    assert_close(model(**inputs), case.tensors["out.output_x_mask"])
    assert_close(model(**{**inputs, "x_mask": None}), case.tensors["out.output"])


@each_case("stdit3", "primitives")
def test_scalar_features(case):
    assert_close(Sinusoid()(Tensor(case.tensors["in.t"])), case.tensors["out.sinusoid"])


@each_case("stdit3", "primitives")
def test_position_tables(case):
    for index, table in enumerate(case["pos_embed"]):
        rows, columns = table["grid_h"], table["grid_w"]
        # The model always takes the base size from the grid; a case's own folds into the scale.
        scale = table["scale"] * round((rows * columns) ** 0.5) / table["base_size"]
        positions = SpatialPositions(table["dim"])(rows, columns, Tensor(np.float32([scale])))
        assert_close(positions.asnumpy().reshape(1, rows * columns, -1), case.tensors[f"out.pos_embed_{index}"])


class Rotated(nn.Cell):
    def __init__(self, size):
        super().__init__()
        self.rope = Rotary(size, PORTABLE)

    def construct(self, x):
        return rotate(x, self.rope(x.shape[0], x.shape[1]))


@each_case("stdit3", "primitives")
def test_rotary_embedding(case):
    x = case.tensors["in.rope_x"].swapaxes(1, 2).copy()
    cell = Rotated(x.shape[-1])
    loading.load_into(cell, Weights("nothing", {}, {}.get))
    assert_close(cell.rope.freqs, case.tensors["out.rope_freqs"], 1e-6)
    assert_close(cell(Tensor(x)).asnumpy().swapaxes(1, 2), case.tensors["out.rope"])
