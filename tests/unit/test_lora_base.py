"""A LoRA keeps the model that it was trained on."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.convert import convert
from mindone_opensora.commands.evaluate import evaluate
from mindone_opensora.config.tools import EvaluateConfig
from mindone_opensora.weights import run
from mindone_opensora.weights.lora import frozen_base
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.sources import open_weights
from tests.saved_runs import FILE, PIPELINE, TESTS, UNADAPTED, WEIGHTS, as_the_release_stored, train


def assert_rests_on_its_base(lora):
    assert np.array_equal(open_model(lora).read(UNADAPTED), WEIGHTS[UNADAPTED])


def write_other_weights(path):
    """They differ only in a tensor that no LoRA adapts."""
    save_file(WEIGHTS | {UNADAPTED: WEIGHTS[UNADAPTED] + 1}, path.with_name("new"))
    return path.with_name("new")


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(PIPELINE / "transformer", tmp_path / "base")


@pytest.fixture
def no_links_to_the_base(monkeypatch, base):
    link = os.link

    def within_one_file_system(source, target):
        if base in source.parents:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(source, target)

    monkeypatch.setattr(os, "link", within_one_file_system)


@pytest.mark.parametrize("by_the_release", [False, True])
def test_it_outlasts_the_pruning_of_its_base(tmp_path, by_the_release):
    whole, lora = tmp_path / "whole", tmp_path / "lora"
    train(whole, lora_rank=None)
    train(lora, whole)
    if by_the_release:
        as_the_release_stored(whole)
        as_the_release_stored(lora)
    convert(str(lora), tmp_path / "exported")
    train(whole, steps=2, lora_rank=None)
    assert run.list_checkpoints(whole) == [run.checkpoint_path(whole, 2)]
    assert len(list(whole.rglob("*.safetensors"))) == len(run.newest_checkpoint(whole).files()) + by_the_release
    assert_rests_on_its_base(lora)
    assert_rests_on_its_base(tmp_path / "exported")
    assert np.array_equal(train(lora, whole, steps=2), WEIGHTS[UNADAPTED])
    shutil.rmtree(whole)
    assert_rests_on_its_base(lora.rename(tmp_path / "moved"))


@pytest.mark.parametrize("fate", ["moved", "replaced"])
def test_it_outlasts_a_move_or_a_replacement_without_a_copy(tmp_path, base, fate):
    train(lora := tmp_path / "lora", base)
    assert (base / FILE).stat().st_nlink == 2
    if fate == "moved":
        base.rename(tmp_path / "elsewhere")
    else:
        write_other_weights(base / FILE).replace(base / FILE)
    assert_rests_on_its_base(lora)
    assert_rests_on_its_base(shutil.copytree(run.checkpoint_path(lora, 1), tmp_path / "alone"))
    assert np.array_equal(train(tmp_path / "next", base, steps=2, resume=str(lora)), WEIGHTS[UNADAPTED])
    shutil.rmtree(lora)
    assert_rests_on_its_base(tmp_path / "next")


def test_a_base_that_is_replaced_while_the_cache_fills_is_not_trained_on(tmp_path, base):
    frozen = train(tmp_path / "lora", base, while_caching=lambda: write_other_weights(base / FILE).replace(base / FILE))
    assert np.array_equal(frozen, WEIGHTS[UNADAPTED])


def test_weights_that_were_written_over_its_base_are_refused_unless_they_are_named(tmp_path, base):
    train(lora := tmp_path / "lora", base)
    shutil.copyfile(write_other_weights(base / FILE), base / FILE)
    with pytest.raises(UserError, match="other weights"):
        open_model(lora)
    with pytest.raises(UserError, match="other weights"):
        train(lora, base, steps=2)
    with pytest.raises(UserError, match="other weights") as refusal:
        evaluate([lora], EvaluateConfig(evaluation={"val_csv_path": str(tmp_path / "table.csv")}))
    assert "_path" not in refusal.value.remedy and "lora_base" in refusal.value.remedy
    assert np.array_equal(open_model(base, lora).read(UNADAPTED), WEIGHTS[UNADAPTED] + 1)
    train(lora, PIPELINE / "transformer", steps=2)
    assert_rests_on_its_base(lora)


def test_naming_other_weights_on_resuming_does_not_cost_the_kept_ones(tmp_path, base):
    train(lora := tmp_path / "lora", base)
    other = write_other_weights(base / FILE).rename(tmp_path / "other.safetensors")
    shutil.rmtree(base)
    with pytest.raises(UserError, match="began on other weights"):
        train(lora, other, steps=2)
    assert_rests_on_its_base(lora)


@pytest.mark.usefixtures("no_links_to_the_base")
def test_runs_on_another_file_system_share_one_copy(tmp_path, base):
    for name in "ab":
        train(tmp_path / name, base)
    shutil.copyfile(write_other_weights(base / FILE), base / FILE)
    frozen_base.keep(open_weights(base), tmp_path / "c")
    assert [(tmp_path / name / "lora_base" / FILE).stat().st_nlink for name in "abc"] == [2, 2, 1]
    assert_rests_on_its_base(tmp_path / "b")


def test_the_kept_files_hold_to_the_umask(tmp_path, base):
    (base / FILE).chmod(0o644)
    previous = os.umask(0o077)
    try:
        frozen_base.keep(open_weights(base), tmp_path / "run")
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "run/lora_base").iterdir()} == {0o600}
    assert stat.S_IMODE((base / FILE).stat().st_mode) == 0o644


@pytest.mark.parametrize(
    "source",
    [
        *(f"inputs/weights/{name}" for name in ("shards", "model-Q8_0.gguf", "all-in-one.safetensors")),
        *(f"reference/checkpoints/{name}" for name in ("hf_folder", "epoch0-global_step200", "legacy_fp32.pth")),
    ],
)
def test_every_container_opens_as_it_did(tmp_path, source):
    copy = shutil.copytree if (TESTS / source).is_dir() else shutil.copy
    original = open_weights(copy(TESTS / source, tmp_path / Path(source).name))
    frozen_base.keep(original, tmp_path / "run")
    kept = frozen_base.as_kept(original, tmp_path / "run")
    assert (kept.config, kept.shapes, kept.folder) == (original.config, original.shapes, tmp_path / "run/lora_base")
    assert all(np.array_equal(kept.read(name), original.read(name)) for name in original.shapes)


def test_an_encoder_that_was_replaced_in_its_place_is_refused(tmp_path):
    pipeline = shutil.copytree(PIPELINE, tmp_path / "pipeline")
    train(lora := tmp_path / "lora", model_path=str(pipeline))
    (pipeline / "vae/README.md").write_text("A note changes nothing.")
    write_other_weights(pipeline / "transformer" / FILE).replace(pipeline / "transformer" / FILE)
    assert np.array_equal(train(lora, steps=2, model_path=str(pipeline)), WEIGHTS[UNADAPTED])
    save_file({name: 2 * each for name, each in load_file(pipeline / "vae" / FILE).items()}, pipeline / "vae" / FILE)
    with pytest.raises(UserError, match=r"pipeline/vae holds other weights.*accept_changes"):
        train(lora, steps=3, model_path=str(pipeline))


def test_a_folder_of_the_users_under_that_name_is_not_replaced(tmp_path, base):
    theirs = shutil.copytree(PIPELINE / "vae", tmp_path / "run/lora_base")
    with pytest.raises(UserError, match="lora_base is in the way"):
        frozen_base.keep(open_weights(base), tmp_path / "run")
    assert (theirs / FILE).read_bytes() == (PIPELINE / "vae" / FILE).read_bytes()
