"""Open-Sora 1.2 on one virtual card, on real footage, beside the same commands on the CPU."""

import pytest

from mindone_opensora.weights.run import Checkpoint, checkpoint_path
from tests.distributed.jobs import logged
from tests.virtual_card.cards import (
    ON_THE_CARD,
    assert_follows,
    on_card,
    probe,
    run,
    training,
)

pytestmark = ON_THE_CARD
TINY, STEPS = "opensora-v1-2/tiny", 20


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(*training(TINY, folder / "cpu", "--train_steps", STEPS))
    settings = ["--dtype", "bf16", "--jit_level", "O1", "--train_steps", STEPS]
    (folder / "card.log").write_text(on_card("--trace", *training(TINY, folder / "card", *settings)))
    return folder


@pytest.mark.long
def test_each_step_follows_the_cpu_with_fused_attention_and_dynamic_shapes(runs):
    assert len(logged(runs / "card", "loss")) == STEPS and len(set(logged(runs / "card", "bucket"))) == 4
    assert_follows(runs / "card", runs / "cpu")
    printed = (runs / "card.log").read_text()
    assert "aclnnFlashAttentionScoreGrad (bfloat16" in printed and "with dynamic shapes" in printed
    assert "deterministic" not in printed


@pytest.mark.long
def test_the_run_says_where_it_ran(runs, script):
    printed = (runs / "card.log").read_text()
    assert "Device: Ascend (virtual card)" in printed and "O1 run unfused" in printed
    for name, expected in (("card", "virtual card"), ("cpu", None)):
        assert set(logged(runs / name, "device")) == {expected}
        assert Checkpoint(checkpoint_path(runs / name, STEPS)).record.get("device") == expected
        script("report", "", runs / name)
        assert ("virtual card" in (runs / name / "report.html").read_text()) == bool(expected)


@pytest.mark.long
def test_a_pipeline_takes_a_card_that_the_process_has_used(runs):
    found, printed = probe("pipeline_on_a_used_card", runs / "card")
    assert found["device"] == "Ascend" and found["shape"][::3] == [1, 3]
    assert "computes on Ascend already" in found["refusal"] and "max_device_memory has no effect" in printed


@pytest.mark.long
def test_fp16_skips_the_updates_that_overflow_until_its_loss_scale_has_backed_off(runs):
    settings = ["--dtype", "fp16", "--init_loss_scale", 2**30, "--loss_scale_factor", 2**10, "--train_steps", 6]
    printed = on_card("--trace", *training(TINY, runs / "fp16", *settings, "--deterministic"))
    skipped = [bool(mark) for mark in logged(runs / "fp16", "skipped")]
    assert skipped == [True, True, False, False, False, False]
    record = Checkpoint(checkpoint_path(runs / "fp16", 6)).record["objectives"]["denoiser"]
    assert (record["updates"], record["loss_scale"]) == (4, 2**10)
    assert logged(runs / "fp16", "loss")[0] == pytest.approx(logged(runs / "cpu", "loss")[0], rel=0.02)
    assert "deterministic kernels" in printed and "deterministic collectives" in printed
