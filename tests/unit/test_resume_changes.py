"""Which changes a resumed run accepts, and what it says about them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES, OBJECTIVES
from mindone_opensora.config.load import Layer, options_of, options_with, resolve_training
from mindone_opensora.config.section import Section, Trait, option
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.training import resume, sources
from mindone_opensora.training.objectives import ObjectiveKind

BASE = {"bucket_config": {"144p": {51: [[1.0, 0.5], 2]}}, "train_steps": 10}


def config(**changes):
    layers = [Layer("", BASE | changes)]
    return resolve_training(layers)


def clips(digest):
    return SimpleNamespace(digest=digest, portable_digest=digest)


def saved(**changes):
    record = {"config": config(**changes).model_dump(mode="json"), "dataset_digest": "a", "batches_per_update": 2}
    return SimpleNamespace(path="step-1", record=json.loads(json.dumps(record | {"ranks": 2, "last_step": 10})))


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(resume.log, "warning", lambda text, *values: said.append(text % values))
    return said


def test_every_option_that_names_a_source_exists():
    assert set(sources.SOURCE_OPTIONS) <= {name for family in FAMILIES.values() for name in options_of(family.options)}


class ToyOptions(Section):
    toy_weight: float = option(1.0, "Steers the run.")
    toy_log: bool = option(False, "Only reports.", Trait.FREE)


TOY = ObjectiveKind("nowhere:Toy", ToyOptions)


@pytest.fixture
def toy_objective(monkeypatch):
    monkeypatch.setitem(OBJECTIVES.built_in, "toy", f"{__name__}:TOY")


@pytest.mark.parametrize("is_named", [True, False])
def test_another_objective_is_another_run(is_named, toy_objective, warnings):
    found = saved()
    if not is_named:
        del found.record["config"]["objective"]
    assert resume.check_changes(found, config(), clips("a"), 2) and not warnings
    with pytest.raises(UserError, match="objective was denoising and is toy"):
        resume.check_changes(found, config(objective="toy"), clips("a"), 2)


def test_an_objectives_own_options_are_compared_by_their_traits(toy_objective, warnings):
    found = saved(objective="toy")
    assert resume.check_changes(found, config(objective="toy", toy_log=True), clips("a"), 2) and not warnings
    with pytest.raises(UserError, match=r"toy_weight was 1\.0 and is 2\.0"):
        resume.check_changes(found, config(objective="toy", toy_weight=2), clips("a"), 2)


def test_an_option_that_is_declared_anew_keeps_its_traits():
    class Redeclared(ToyOptions):
        traits = (Trait.NOTED,)
        toy_log: bool = option(True, "Reports by default.")

    assert options_with(Redeclared, Trait.FREE) == {"toy_log"}
    assert options_with(Redeclared, Trait.NOTED) == {"toy_weight", "toy_log"}
    assert not options_with(ToyOptions, Trait.NOTED)


@pytest.mark.parametrize(
    "changes",
    [{}, {"train_steps": 99}, {"csv_path": "moved.csv"}, {"max_bad_clips": 99}, {"val_steps": 3}, {"jit_level": "O0"}],
)
def test_free_changes_need_no_word(changes, warnings):
    assert resume.check_changes(saved(), config(**changes), clips("a"), 2) and not warnings


@pytest.mark.parametrize(
    ("changes", "digest", "explanation", "keeps_position"),
    [
        ({"start_learning_rate": 0.5}, "a", "start_learning_rate was 0.0001 and is 0.5", True),
        ({"transform_name": "center"}, "a", "transform_name was resize_crop and is center", True),
        ({"seed": 1}, "a", "seed was 42 and is 1", False),
        ({"bucket_config": {"144p": {51: [1.0, 4]}}}, "a", "bucket_config was", False),
        ({}, "b", "clips or captions differ", False),
    ],
)
def test_changes_that_steer_the_run_must_be_accepted(changes, digest, explanation, keeps_position, warnings):
    with pytest.raises(UserError, match=f"{explanation}.*--accept_changes"):
        resume.check_changes(saved(), config(**changes), clips(digest), 2)
    assert resume.check_changes(saved(), config(**changes, accept_changes=True), clips(digest), 2) is keeps_position
    assert explanation in warnings[0]


def test_another_division_of_the_work_is_explained(warnings):
    assert resume.check_changes(saved(), config(zero_stage=3, dtype="fp16"), clips("a"), 8)
    assert "dtype was auto and is fp16; zero_stage was 0 and is 3" in warnings[0]
    assert "8 batches instead of 2" in warnings[1]


@pytest.mark.parametrize(("settings", "warns"), [({}, True), ({"decay_steps": 10}, False)])
def test_a_longer_run_says_if_it_stretches_the_decay(settings, warns, warnings):
    resume.explain_extent(saved(), config(scheduler="cosine_decay", **settings).optimizer, 2, 20)
    assert ["until step 20 instead of 10" in text for text in warnings] == [True] * warns


def table_at(folder, captions=("a", "b")):
    return Dataset(folder, [f"{folder}/x/0.mp4", f"{folder}/y/1.mp4"], list(captions), np.ones((2, 3), np.int32))


def vae_at(folder, changed_from=0):
    (folder / ".cache").mkdir(parents=True)
    (folder / ".cache" / "note").write_text(str(folder))
    values = np.arange(200_000, dtype=np.float32)
    values[len(values) - changed_from :] = 0
    values.tofile(folder / "model.safetensors")
    return {"vae_checkpoint": str(folder)}


def test_data_and_weights_may_move_but_not_change(tmp_path, warnings):
    first = vae_at(tmp_path / "old")
    found = saved(**first)
    found.record |= resume.identity(config(**first), table_at("/job-1"))
    moved = config(**vae_at(tmp_path / "new"))
    assert resume.check_changes(found, moved, table_at("/scratch/job-2"), 2) and not warnings
    with pytest.raises(UserError, match="clips or captions differ"):
        resume.check_changes(found, moved, table_at("/scratch/job-2", "ac"), 2)
    for other in (vae_at(tmp_path / "tuned", changed_from=2000), {"vae_checkpoint": "org/hub-name"}):
        with pytest.raises(UserError, match="vae_checkpoint was"):
            resume.check_changes(found, config(**other), table_at("/job-1"), 2)
