"""The step with static shapes, kept outputs and buffers of one width, and where the host waits for it."""

import re

import pytest

from tests.distributed.jobs import logged, state_of
from tests.virtual_card.cards import ON_THE_CARD, assert_follows, on_card, probe, relative_error, run, training

pytestmark = ON_THE_CARD
TINY = "opensora-v1-2/tiny"
ONE_SHAPE = ["--image_size", 32, 32, "--num_frames", 5, "--depth", 1, "--train_steps", 4, "--ema_decay", 0.5]
ONE_SHAPE += ["--ckpt_save_steps", 2]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(*training(TINY, folder / "cpu", *ONE_SHAPE))
    words = training(TINY, folder / "card", *ONE_SHAPE, "--dtype", "bf16", "--use_recompute")
    status, printed = probe("train_in_small_buffers", *words[words.index("train") :], options=["--trace"])
    assert status == 0 and "with static shapes" in printed
    return folder, printed


def test_it_follows_the_cpu(runs):
    assert "Using the fast kernels" in runs[1] and re.search(r"aclnnFlashAttentionScoreGrad .* SBH", runs[1])
    assert len(logged(runs[0] / "card", "loss")) == 4
    assert_follows(runs[0] / "card", runs[0] / "cpu")


def test_the_average_takes_every_update_although_its_copy_runs_beside_the_next_pass(runs):
    card, cpu = (state_of(runs[0] / name, 4) for name in ("card", "cpu"))
    assert relative_error(card["weights"] - card["ema"], cpu["weights"] - cpu["ema"]) < 0.1


def test_a_checkpoint_that_is_written_beside_the_next_updates_holds_its_own_step(runs):
    card, cpu, later = (state_of(runs[0] / name, step) for name, step in (("card", 2), ("cpu", 2), ("cpu", 4)))
    assert relative_error(card["exp_avg"], cpu["exp_avg"]) < 0.1 < relative_error(card["exp_avg"], later["exp_avg"])
    assert relative_error(card["weights"] - card["ema"], cpu["weights"] - cpu["ema"]) < 0.1


def test_the_log_has_the_cards_own_memory_and_no_utilisation_of_a_card_that_is_not_described(runs):
    on_the_card, on_the_cpu = (logged(runs[0] / name, "peak_gib") for name in ("card", "cpu"))
    assert 0 < min(on_the_card) <= max(on_the_card) < min(on_the_cpu)
    assert set(logged(runs[0] / "card", "utilisation")) == {None} and "No utilisation is logged" in runs[1]


def test_the_host_waits_for_the_card_after_the_gradients_and_launches_the_whole_update_without_waiting(runs):
    """The section "The host" of docs/performance.md rests on it."""
    events = re.findall(
        r"virtual card: (aclnnFlashAttentionScoreGrad|\w*Adam|aclnnInplaceCopy|wait for the card)", runs[1]
    )
    letters = {"aclnnFlashAttentionScoreGrad": "g", "Adam": "u", "aclnnInplaceCopy": "p", "wait for the card": "W"}
    order = "".join(letters[event] for event in events)
    updates = re.findall("u+p*", order)  # a wait would cut the publishing of the weights short
    assert len(re.findall("gp*W", order)) == len(updates) == 4
    assert min(map(len, updates[1:])) > 50  # the first compiles its graphs


@pytest.mark.long
def test_a_bucket_that_does_not_fit_stops_the_run_before_its_first_step(tmp_path):
    buckets = '{"32": {1: [1.0, 2], 5: [1.0, 2], 17: [1.0, 10]}}'
    wide = ["--bucket_config", buckets, "--hidden_size", 512, "--depth", 4, "--max_device_memory", "0.2GB"]
    printed = on_card(
        *training(TINY, tmp_path, *wide, "--dtype", "bf16", "--train_steps", 4, "--offload_optimizer"), status=2
    )
    assert "Trying the costliest batch, 10 clips of 17x24x40" in printed
    assert "Out of memory on a batch of 10 in the bucket 17x24x40" in printed
    assert not (tmp_path / "metrics.jsonl").exists()
