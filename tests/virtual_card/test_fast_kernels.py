"""Real trials of the fast kernels, on cards with faults that show only on thousands of tokens."""

import re

import numpy as np
import pytest

from tests.distributed.jobs import ROOT, logged, tensors_of
from tests.virtual_card.cards import ON_THE_CARD, latents_in, on_card, probe, training

pytestmark = ON_THE_CARD
PIPELINE, TINY = ROOT / "tests/pipelines/wan", "wan/tiny-t2v"
TRIAL = "Trying the fast kernels"


def sample(folder, name, *card, more=()):
    words = ["--ckpt_path", PIPELINE, "--captions", "a", "--image_size", 32, 32, "--num_frames", 5, *more]
    words += ["--sampling_steps", 2, "--use_vae_decode", False, "--output_path", folder / name]
    return on_card(*card, "mindone-opensora", "sample", *words, trial=True, XDG_CACHE_HOME=str(folder / "cache"))


def train(folder, name, *card, more=()):
    words = training(TINY, folder / name, "--cache_folder", folder / "latents", "--train_steps", 2, *more)
    return on_card(*card, *words, trial=True, XDG_CACHE_HOME=str(folder / "cache"))


def test_sampling_does_without_kernels_that_are_wrong_on_thousands_of_tokens(tmp_path):
    printed = sample(tmp_path, "out", "--fault", "wrong")
    assert re.search(r"Using the usual kernels: .* failed their trial \(on 4,416 tokens the prediction", printed)
    assert np.isfinite(latents_in(tmp_path / "out")).all()


@pytest.mark.long
@pytest.mark.xdist_group("card-trial-crash")
def test_a_crash_in_the_trial_leaves_the_job_unharmed_and_is_not_risked_again(tmp_path):
    printed = sample(tmp_path, "first", "--fault", "crash")
    assert TRIAL in printed and "failed their trial (its process crashed with SIGSEGV)" in printed
    printed = sample(tmp_path, "again", "--fault", "crash")
    assert TRIAL not in printed and "crashed with SIGSEGV), as kept in" in printed
    sample(tmp_path, "usual", more=["--fast_kernels", False])
    assert np.array_equal(latents_in(tmp_path / "first"), latents_in(tmp_path / "usual"))


@pytest.mark.long
@pytest.mark.xdist_group("card-trial-pipeline")
def test_a_pipeline_tries_them_before_it_takes_the_card(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = probe("pipelines_with_and_without_fast_kernels", PIPELINE, trial=True)[0]
    assert found == {"card was open": [False], "lenient": [True, False]}


@pytest.mark.long
@pytest.mark.xdist_group("card-trial-mpirun")
def test_under_mpirun_each_rank_tries_its_own_card(tmp_path):
    printed = sample(tmp_path, "out", "--cards", 2, "--launcher", "mpirun", "--fault", "crash", "--faulty_card", 1)
    assert "on rank 1 the fast ones failed their trial (its process crashed" in printed
    assert len(latents_in(tmp_path / "out")) == 1


@pytest.mark.long
@pytest.mark.xdist_group("card-trial-msrun")
def test_all_ranks_take_the_usual_kernels_if_one_card_fails(tmp_path):
    ranks = ["--cards", 2, "--log_dir", tmp_path / "logs"]
    printed = train(tmp_path, "faulty", *ranks, "--fault", "wrong", "--faulty_card", 1)
    assert "Using the usual kernels: on rank 1 the fast ones failed their trial" in printed
    assert sorted(path.stem.partition("-")[2] for path in tmp_path.rglob("fast-kernels/*")) == ["failed", "passed"]
    train(tmp_path, "usual", *ranks, more=["--fast_kernels", False])
    assert logged(tmp_path / "faulty", "loss") == logged(tmp_path / "usual", "loss")
    np.testing.assert_equal(*(tensors_of(tmp_path / run, 2) for run in ("faulty", "usual")))


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(name, marks=pytest.mark.xdist_group(f"card-trial-{name}"))
        for name in ("wan/tiny-i2v", "cogvideox/tiny-i2v", "opensora-v1-2/tiny", "opensora-v1-1/tiny")
    ],
)
def test_every_family_passes_on_a_sound_card(config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    reason = probe("trial_of", config, trial=True)[0]
    print(reason)
    assert reason.startswith("they passed their trial")
