"""The files that the old scripts read and write, and what they say about bad ones."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.legacy.runs import keep_old_log, newest_run
from mindone_opensora.config.load import read_layers, resolve
from mindone_opensora.data.old_caches import files_in, read_stored_prompt
from mindone_opensora.families.opensora.options import OpenSoraConfig
from mindone_opensora.media.scores import psnr, ssim
from mindone_opensora.sampling.files import reserve_stem
from mindone_opensora.training import metrics


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_old_log_follows_the_run_and_forgets_unsaved_steps(tmp_path, monkeypatch):
    config = OpenSoraConfig(run={"seed": 7})
    monkeypatch.setattr(metrics, "listeners", [lambda *event: keep_old_log(config, *event)])
    first = metrics.Metrics(tmp_path, 0, 3)
    for step, loss in ((1, 0.5), (2, float("nan")), (3, 0.25)):
        first.log({"step": step, "loss": loss, "step_s": 2.0})
    first.log({"step": 3, "val_loss": 0.75}, metrics.VALIDATION_FILE)
    lines = ["step\tloss\ttrain_time(s)", "1\t0.5\t2", "2\tnan\t2", "3\t0.25\t2"]
    assert Path("result.log").read_text().splitlines() == lines
    assert Path("result_val.log").read_text() == "step\tloss\n3\t0.75\n"
    first.close()
    metrics.Metrics(tmp_path, 2, 3).close()
    assert Path("result.log").read_text().splitlines() == lines[:3]
    assert resolve(OpenSoraConfig, read_layers("args.yaml")) == config


def test_the_newest_run_is_the_one_that_saved_last(tmp_path):
    assert newest_run(tmp_path) is None
    for name, saved in (("2025-01-01T00-00-00", 200), ("2025-02-01T00-00-00", 100), ("other", 300)):
        (step := tmp_path / name / "checkpoints/step-00000001").mkdir(parents=True)
        os.utime(step, (saved, saved))
    (tmp_path / "2025-03-01T00-00-00").mkdir()
    assert newest_run(tmp_path).name == "2025-01-01T00-00-00"


def test_the_old_ports_stored_prompts_are_read_in_order(tmp_path):
    embedding = np.arange(6, dtype=np.float32).reshape(1, 3, 2)
    for name in ("1000-Last.npz", "999-A-cat,-asleep..npz"):
        np.savez(name, text_emb=embedding, mask=np.array([[1, 1, 0]], np.uint8), tokens=np.zeros((1, 3)))
    first, last = files_in(tmp_path, "text_embed_folder", (".npz",))
    prompt, rows = read_stored_prompt(first)
    assert (prompt, rows.tolist(), last.name) == ("A-cat,-asleep.", [[0, 1], [2, 3]], "1000-Last.npz")
    np.savez(first, text_emb=np.array([print]), mask=np.ones(1))
    last.write_bytes(last.read_bytes()[:100])
    for path in (first, last):
        with pytest.raises(UserError, match="not a stored embedding"):
            read_stored_prompt(path)


def test_no_sample_takes_anothers_name(tmp_path):
    Path("a.b.mp4").touch()
    assert [reserve_stem(tmp_path, "a.b", {"n": n}).name for n in range(2)] == ["a.b-2", "a.b-3"]
    assert json.loads(Path("a.b-2.json").read_text())["n"] == 0


def test_scores_follow_their_definitions():
    first, second = np.random.default_rng(0).integers(0, 250, (2, 1, 7, 7, 1), np.uint8)
    assert psnr(first, first + 5) == pytest.approx(20 * np.log10(51))
    (mean_a, mean_b), covariances = (first.mean(), second.mean()), np.cov(first.ravel(), second.ravel())
    c1, c2 = 2.55**2, 7.65**2
    expected = (2 * mean_a * mean_b + c1) * (2 * covariances[0, 1] + c2)
    assert ssim(first, second) == pytest.approx(expected / (mean_a**2 + mean_b**2 + c1) / (covariances.trace() + c2))
    assert ssim(first, first) == pytest.approx(1) and np.isfinite(psnr(first, first))


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("scripts/infer_t5.py", "", "exactly one source"),
        ("scripts/infer_t5.py", "--csv_path clash.csv", "different captions, but share a.npz"),
        ("scripts/infer_vae.py", "", "Set csv_path"),
        ("scripts/infer_vae_decode.py", "", "samples/denoised_latents is not a folder"),
        ("scripts/infer_vae_decode.py", "--latent_folder cut --vae_checkpoint random:tiny", "holds no latents"),
        ("scripts/infer_vae_decode.py", "--latent_folder flat --vae_checkpoint random:tiny", "of shape (3,)"),
        ("scripts/inference.py", "--model_version v1.2 --text_embed_folder flat", "holds no .npz"),
        ("tools/convert_vae.py", "", "Pass --src"),
        ("tools/convert_t5.py", "--src clash.csv cut/a.npy", "No index"),
    ],
)
def test_bad_input(script, name, line, words):
    Path("clash.csv").write_text("video,caption\na.mp4,one\na.mov,two\n")
    for folder in ("cut", "flat"):
        Path(folder).mkdir()
    np.save("flat/a.npy", np.zeros(3))
    Path("cut/a.npy").write_bytes(Path("flat/a.npy").read_bytes()[:-1])
    assert words in script(name, line, status=2).err
    assert not any(Path("samples").glob("*"))
