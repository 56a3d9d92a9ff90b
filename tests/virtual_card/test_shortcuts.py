"""The card's kernels for sparse attention and int8, and a denoiser that leaves the card."""

import pytest

from tests.virtual_card.cards import ON_THE_CARD, probe

pytestmark = ON_THE_CARD
BF16 = 0.015  # of the largest value


@pytest.fixture(scope="module")
def found():
    return probe("shortcuts", options=["--trace"])


def test_sparse_attention_is_dense_attention_under_the_same_mask(found):
    preferred, other, unmasked = found[0]["sparse"]
    print(f"Sparse attention is off by {preferred:.2%}")
    assert preferred < BF16 and min(other, unmasked) > 0.1 and "bool[2048, 2048]" in found[1]


def test_int8_equals_a_model_of_the_same_rounding_in_values_and_gradients(found):
    gaps = found[0]["int8"]
    print("int8's value and gradient are off by {:.2%} and {:.2%}".format(*gaps["same"]))
    assert max(gaps["same"]) < BF16 and min(gaps["exact"]) > 0.05 and "aclnnQuantMatmulV4" in found[1]


@pytest.mark.long
def test_a_denoiser_is_read_once_even_if_it_must_make_room_for_the_vae(tmp_path):
    found, _ = probe("videos_with_and_without_room", tmp_path)
    assert found["reads"] == [1, 1, 1] and found["came back"] and found["reads with a new LoRA"] == 2
    assert found["equal to the first"] == [True, True, True, False]
