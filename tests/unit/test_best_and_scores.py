"""The best checkpoint, the scores of a video, and the pages that compare."""

import json

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.commands.evaluated_weights import spread
from mindone_opensora.demo.clips import draw_clip
from mindone_opensora.media.scores import flicker, motion
from mindone_opensora.reports.evaluation import Result, claim_folder, write_evaluation
from mindone_opensora.training import best, checkpoint
from mindone_opensora.weights import run

MARKUP = "<script>$x$ 猫"


def test_the_best_checkpoint_is_linked_and_outlasts_pruning(tmp_path):
    for step in range(1, 6):
        run.checkpoint_path(tmp_path, step).mkdir(parents=True)
    for step in (1, 2):
        best.mark(tmp_path, best.candidate(step, {"val_loss": 1 / step}, "clips"))
    checkpoint.prune(tmp_path, keep=2)
    assert list(map(run.checkpoint_step, run.list_checkpoints(tmp_path))) == [2, 4, 5]
    moved = tmp_path.rename(tmp_path.with_name("moved"))
    assert (moved / "best").resolve() == run.checkpoint_path(moved, 2).resolve()
    run.checkpoint_path(moved, 2).rmdir()
    assert best.read_best(moved) is None


def test_a_lower_loss_or_a_higher_psnr_wins_on_the_same_clips():
    low, high = ({"val_loss": value} for value in (1.0, 2.0))
    assert best.candidate(2, low, "a").beats(best.candidate(1, high, "a"))
    assert not best.candidate(2, high, "a").beats(best.candidate(1, low, "a"))
    assert best.candidate(2, high, "other clips").beats(best.candidate(1, low, "a"))
    sharp, blurred = ({"val_psnr": 50 - value, "val_ema_psnr": value} for value in (30.0, 20.0))
    assert best.candidate(2, sharp, "a").beats(best.candidate(1, blurred, "a"))


def test_evaluate_takes_the_newest_the_best_and_others_evenly(tmp_path):
    paths = [run.checkpoint_path(tmp_path, step) for step in range(10)]
    chosen = [list(map(run.checkpoint_step, spread(paths, count, paths[7]))) for count in (1, 2, 4, 20)]
    assert chosen == [[9], [7, 9], [0, 3, 7, 9], list(range(10))]


def test_motion_tells_a_frozen_video_from_a_steady_one():
    moving = draw_clip("red", "left", np.random.default_rng(0))
    frozen = np.repeat(moving[:1], 9, 0)
    flashing = frozen + (np.arange(9, dtype=np.uint8) % 2 * 10)[:, None, None, None]
    assert flicker(frozen) == 0 and flicker(flashing) == 10 and flicker(moving[:1]) == motion(moving[:1]) == 0
    assert motion(moving) > 10 * max(motion(frozen), motion(flashing)) and motion(moving[::2]) > 1.5 * motion(moving)


def test_the_evaluation_ranks_within_groups_and_keeps_text_as_text(tmp_path, capsys):
    def sample(group, step):
        return [{"file": f"{group}-{step}/000.mp4", "motion": 1.0, "flicker": 2.0}]

    losses = [(MARKUP, 0, 0, 4.0), (MARKUP, 9, 0, 1.0), (MARKUP, 5, 0, float("nan")), ("b", 0, 1, 0.5)]
    results = [
        Result(name, step, False, group, [loss, loss], sample(group, step)) for name, step, group, loss in losses
    ]
    write_evaluation(tmp_path, results, {"prompts": [MARKUP], "val_csv_path": MARKUP, "held_out_clips": 2})
    rows = json.loads((tmp_path / "evaluation.json").read_text())["results"]
    assert [(row["rank"], row["step"]) for row in rows] == [(1, 9), (2, 0), (3, 5), (1, 0)] and rows[0][
        "change"
    ] == -0.75
    page = (tmp_path / "index.html").read_text()
    assert "<script>" not in page and page.count("<video") == 4 and "only within a group" in page
    assert "-75.0%" in capsys.readouterr().out
    claim_folder(tmp_path)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UserError, match="is no evaluation"):
        claim_folder(tmp_path)


def test_report_overlays_runs_and_names_what_differs(script, tmp_path):
    for name, rate in ((MARKUP, 0.125), ("b", 0.25)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text(
            "".join(f'{{"step": {n}, "loss": {rate / n}}}\n' for n in (1, 2))
        )
        (tmp_path / name / "config.yaml").write_text(f"optimizer: {{start_learning_rate: {rate}, warmup_steps: 7}}")
    script("report", "", tmp_path / "b", tmp_path / MARKUP)
    page = (tmp_path / "b/comparison.html").read_text()
    assert "<td>0.25</td><td>0.125</td>" in page and "warmup_steps" not in page
    assert "<script>" not in page and page.count("<img") == 1
    assert "holds no checkpoint" in script("evaluate", "", tmp_path / "b", status=2).err
