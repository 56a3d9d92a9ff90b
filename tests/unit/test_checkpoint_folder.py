"""Saving, finding and refusing checkpoints, with small arrays in place of a network."""

import json
import shutil

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.layout import Piece
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.training import resume
from mindone_opensora.training.ema import MovingAverage
from mindone_opensora.training.metrics import FILE, Metrics, read_metrics
from mindone_opensora.training.saving import Saver
from mindone_opensora.weights import run

EXCHANGE = Exchange(ALONE)


class State:
    slots = ("weights", "exp_avg", "exp_avg_sq")

    def __init__(self, value):
        self.value = value

    def pieces(self, slot):
        yield Piece("w", 0, 6, 0), lambda: np.full(6, self.value, np.float32)

    def record(self):
        return {"config": {}, "shapes": {"w": (2, 3)}, "has_ema": False}


def save(output, step, keep=3, value=None):
    with Saver(output, EXCHANGE) as saver:
        saver.save({"step": step}, {"net": State(value or step)}, keep)
        saver.finish()
    return run.checkpoint_path(output, step)


def start(output, source="auto"):
    found = resume.find_start(source and str(source), output, EXCHANGE)
    return found and found.record["step"]


def names(output):
    return sorted(path.name for path in (output / run.FOLDER).iterdir())


def test_only_the_newest_are_kept(tmp_path):
    for step in (1, 2, 10):
        save(tmp_path, step, keep=2)
    assert names(tmp_path) == ["step-00000002", "step-00000010"]
    assert run.open_run(tmp_path).read("w").tolist() == [[10] * 3] * 2


def test_weights_that_are_not_finite_never_replace_the_only_checkpoint(tmp_path):
    save(tmp_path, 1, keep=1)
    with pytest.raises(UserError, match="no longer finite"):
        save(tmp_path, 2, keep=1, value=np.nan)
    assert names(tmp_path) == ["step-00000001"] and start(tmp_path) == 1


def flip_a_bit(folder):
    data = bytearray((folder / "weights-00000.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "weights-00000.safetensors").write_bytes(data)


def edit_the_record(folder, **changes):
    record = json.loads((folder / run.RECORD).read_text())
    (folder / run.RECORD).write_text(json.dumps(record | (changes or {"step": 7})))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        edit_the_record,
        lambda folder: (folder / "optimizer-00000.safetensors").unlink(),
        lambda folder: (folder / run.RECORD).unlink(),
        lambda folder: (folder / run.RECORD).write_text("{"),
        lambda folder: (folder / run.RECORD).write_text("{}"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_but_never_for_a_fresh_start(tmp_path, damage):
    first = save(tmp_path, 1)
    damage(second := save(tmp_path, 2))
    with pytest.raises(UserError):
        start(tmp_path / "other", second)
    assert start(tmp_path) == 1
    assert names(tmp_path)[0].startswith("damaged-step-00000002")
    damage(first)
    with pytest.raises(UserError, match=r"No checkpoint in .* is whole"):
        start(tmp_path)


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    edit_the_record(save(tmp_path, 2), format_version=run.FORMAT_VERSION + 1)
    with pytest.raises(UserError, match="Upgrade"):
        start(tmp_path)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


def test_where_a_run_starts(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    assert start(old) is None and start(old, None) is None
    first, second = save(old, 1), save(old, 2)
    assert [start(old), start(old, old), start(old, second), start(new, old), start(new, first)] == [2, 2, 2, 2, 1]
    for output, source, message in (
        (old, None, "holds a run already"),
        (old, first, "the newest is not"),
        (new, tmp_path / "typo", "no checkpoint to resume"),
    ):
        with pytest.raises(UserError, match=message):
            start(output, source)


def test_one_job_holds_a_folder_and_clears_what_a_killed_one_left(tmp_path):
    saved = save(tmp_path, 1)
    shutil.copytree(saved, saved.with_name(".unfinished-step-00000002"))
    with resume.claim(tmp_path, EXCHANGE):
        assert names(tmp_path) == ["step-00000001"]
        with pytest.raises(UserError, match="Another job"), resume.claim(tmp_path, EXCHANGE):
            pass
    with resume.claim(tmp_path, EXCHANGE):
        assert start(tmp_path) == 1


def test_metrics_forget_later_steps_and_a_torn_line(tmp_path):
    (tmp_path / FILE).write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4, "lo')
    metrics = Metrics(tmp_path, 2, 5)
    metrics.log({"step": 3, "loss": float("nan")})
    metrics.close()
    assert read_metrics(tmp_path / FILE) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": None}]


def test_a_full_disk_under_the_metrics_is_explained(tmp_path):
    metrics = Metrics(tmp_path, 0, 5)
    (tmp_path / FILE).unlink()
    (tmp_path / FILE).symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"metrics.jsonl: No space left on device. .* --resume auto"):
        metrics.log({"step": 1, "loss": 0.5})
    metrics.close()


def test_the_background_average_has_the_bits_of_the_plain_formula():
    expected, *updates = np.random.default_rng(0).standard_normal((4, 150_001), np.float32)
    average = MovingAverage(0.99, warms_up=False)
    average.add(expected.copy())
    for weights in updates:
        average.follow([weights], 1)
        expected += np.float32(1 - 0.99) * (weights - expected)
    assert average.part(0).tobytes() == expected.tobytes()
