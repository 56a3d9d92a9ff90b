"""Wan's step through the Ascend compiler, at full width and small depth."""

import pytest

from mindone_opensora.backend import standins
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.planning.setup import Kept, Setup
from mindone_opensora.training.objectives.objective import open_objective

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))]


def test_a_lora_of_the_1_3b_keeps_a_half_precision_input_and_attentions_outputs_for_each_block():
    """If a block's casts were not recomputed, each block would keep 1 GiB more."""
    config = sizes_only("wan/2.1-t2v-1.3b-lora", transformer={"num_layers": 4}, image_size=(480, 832))
    shape = BatchShape(1, 81, 480, 832)
    report, setup = dry_run(config, [shape]), Setup.of(config, 1).keeping(Kept(attention=1))
    assert report.peak_gib < 6.5
    assert open_objective(config).memory([shape]).peak_gib(shape, setup) == pytest.approx(report.peak_gib, 0.05)
    assert report.kernels["FlashAttentionScoreGrad"] == 4 * 2
    assert report.kernels["FlashAttentionScore"] == 4 * 3  # only that to the text is computed again


@pytest.mark.long
def test_with_offloading_a_further_block_adds_only_its_adapters_and_attention_is_not_computed_again():
    shape, own = BatchShape(1, 81, 480, 832), {"offload_parameters": True, "offload_activations": True}
    configs = [
        sizes_only("wan/2.1-t2v-1.3b-lora", transformer={"num_layers": depth}, image_size=(480, 832), **own)
        for depth in (3, 6)
    ]
    shallow, deep = (dry_run(config, [shape] * 2) for config in configs)
    assert deep.peaks_gib[1] - shallow.peaks_gib[1] < 3 * 0.03  # a block's weights are 0.09 GiB, and it saves 0.2
    assert deep.peaks_gib[1] < 1.02 * deep.peaks_gib[0]
    assert deep.kernels["FlashAttentionScore"] == 2 * 6 * 3  # that to the text is computed twice
    setup = Setup.of(configs[1], 1).keeping(Kept(attention=1))
    assert open_objective(configs[1]).memory([shape]).peak_gib(shape, setup) == pytest.approx(deep.peak_gib, 0.1)


@pytest.mark.long
def test_both_experts_take_no_more_of_the_card_than_one():
    """The clip is small, so that a second model or a second optimizer on the card would show."""
    shape, name = BatchShape(1, 5, 128, 128), "wan/2.2-t2v-a14b-lora"
    own = {"transformer": {"num_layers": 2}, "lora_rank": 128, "sequence_parallel_shards": 1, "zero_stage": 0}
    one, both = (dry_run(sizes_only(name, expert=side, **own), [shape] * 2) for side in ("high", "both"))
    assert both.peak_gib < 1.05 * one.peak_gib
    assert both.kernels["FlashAttentionScoreGrad"] == 2 * one.kernels["FlashAttentionScoreGrad"]


@pytest.mark.long
def test_distillation_holds_no_more_in_its_second_cycle_and_plan_knows_its_memory():
    config = sizes_only("wan/2.1-t2v-1.3b-distill", transformer={"num_layers": 4}, dynamic_shapes=False)
    shape = BatchShape(1, 81, 480, 832)
    report, setup = dry_run(config, [shape] * 2), Setup.of(config, 1).keeping(Kept(attention=1))
    assert report.peaks_gib[1] < 1.02 * report.peaks_gib[0]
    assert open_objective(config).memory([shape]).peak_gib(shape, setup) == pytest.approx(report.peak_gib, 0.1)


@pytest.mark.long
def test_plan_knows_the_memory_of_a_vace_lora_and_its_branch_is_recomputed_block_by_block():
    branch = {"num_layers": 4, "vace_layers": [0, 2]}
    config, shape = sizes_only("wan/2.1-vace-1.3b-lora", transformer=branch), BatchShape(1, 81, 480, 832)
    report = dry_run(config, [shape, shape._replace(frames=17)], kept=Kept(attention=1))
    setup = Setup.of(config, 1).keeping(Kept(attention=1))
    assert open_objective(config).memory([shape]).peak_gib(shape, setup) == pytest.approx(report.peak_gib, 0.1)
    assert report.kernels["FlashAttentionScoreGrad"] == 2 * 5 * 2  # none in the first main block, before any hint
