import pytest

pytest.importorskip("torch")

from mindone_opensora.backend.kernels import PORTABLE
from tests import shortcuts

pytestmark = pytest.mark.usefixtures("graph_mode")


def test_sparse_attention_is_dense_attention_under_the_mask_that_each_head_prefers():
    preferred, other, unmasked = shortcuts.sparse_attention_gaps(PORTABLE)
    assert preferred < 1e-5 and min(other, unmasked) > 0.1


def test_int8_rounds_as_its_model_does_and_passes_the_gradient():
    gaps = shortcuts.int8_gaps(PORTABLE)
    assert max(gaps["same"]) < 1e-5 and min(gaps["exact"]) > 0.05
