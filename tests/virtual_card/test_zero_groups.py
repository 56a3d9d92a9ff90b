"""Four virtual cards in two of ZeRO's groups make the run that one makes, through HCCL's own collectives."""

import pytest

from tests.distributed.jobs import TRAINING, Job, assert_equivalent
from tests.virtual_card.cards import ON_THE_CARD, assert_follows, cards

pytestmark = [*ON_THE_CARD, pytest.mark.long]
# Ranks sum the norm in another order. Clipping by it could tip a weight's rounding to bf16, so it is off.
CARD = {"device_target": "Ascend", "max_grad_norm": None}
GROUPS = CARD | {"zero_group_size": 2}
OFFLOADED = {"offload_optimizer": True, "offload_parameters": True}


def test_one_layer_in_fp32_matches_one_card_and_the_network_in_bf16_follows_it(tmp_path_factory):
    one, four = (Job(tmp_path_factory.mktemp(name)) for name in ("one", "four"))
    cached = {"cache_folder": one.folder / "cache"}
    one.add("cache", "cache", TRAINING | CARD | cached)
    one.train("layer", one_layer=True, gradient_accumulation_steps=8, **CARD)
    one.train("network", gradient_accumulation_steps=4, **CARD, **cached)
    four.train("stage2", one_layer=True, gradient_accumulation_steps=2, zero_stage=2, **GROUPS)
    four.train("stage3", one_layer=True, gradient_accumulation_steps=2, zero_stage=3, **GROUPS)
    four.train("offloaded", zero_stage=3, use_recompute=True, **OFFLOADED, **GROUPS, **cached)
    one.run(cards(1))
    four.run(cards(4))
    for name in ("stage2", "stage3"):
        assert_equivalent(four / name, one / "layer")
    assert_follows(four / "offloaded", one / "network", loss=0.002, norm=0.01)
