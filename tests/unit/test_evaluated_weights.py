"""Which weights `evaluate` takes while runs go on. The sum of the weights stands in for the loss."""

import json
import shutil

import numpy as np
import pytest

from mindone_opensora.backend.graph import to_array
from mindone_opensora.commands import evaluate as evaluation
from mindone_opensora.commands.evaluated_weights import open_subject
from mindone_opensora.commands.scorer import Scorer
from mindone_opensora.config.tools import EvaluateConfig
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.training.previews import Previews
from mindone_opensora.weights import run
from tests.saved_runs import PIPELINE, UNADAPTED, WEIGHTS, as_the_release_stored, train

NO_INPUTS = {None: []}
FIRST_SUM = pytest.approx(sum(values.sum(dtype=float) for values in WEIGHTS.values()))


@pytest.fixture
def evaluate(monkeypatch):
    def losses(scorer, *_):
        own = (value for name, value in scorer.objective.network.parameters_and_names() if "lora_" not in name)
        return [sum(to_array(value).sum(dtype=float) for value in own)]

    monkeypatch.setattr(Previews, "embed", lambda _: None)
    monkeypatch.setattr(Scorer, "losses", losses)
    monkeypatch.setattr(Scorer, "samples", lambda *_: [{"file": "a.png", "motion": 0.0, "flicker": 0.0}])

    def call(output, meanwhile=lambda: None):
        def inputs(_):
            meanwhile()
            return NO_INPUTS

        monkeypatch.setattr(Scorer, "inputs", inputs)
        config = EvaluateConfig(evaluation={"val_csv_path": str(output.with_name("table.csv"))})
        return {result.step: result.loss for result in evaluation.evaluate([output], config)}

    return call


def test_what_is_pruned_meanwhile_is_left_out_and_the_newest_is_taken(tmp_path, evaluate):
    for steps in (1, 2):
        train(output := tmp_path / "run", steps=steps, lora_rank=None, ckpt_max_keep=2)
    assert list(evaluate(output, lambda: shutil.rmtree(run.checkpoint_path(output, 1)))) == [0, 2]
    assert list(evaluate(output, lambda: train(output, steps=3, lora_rank=None))) == [0, 3]


@pytest.mark.parametrize("by_the_release", [False, True])
def test_a_lora_is_put_on_its_own_base_though_that_run_has_gone_on(tmp_path, evaluate, by_the_release):
    train(whole := tmp_path / "whole", lora_rank=None)
    for steps in (1, 2):
        train(lora := tmp_path / "lora", whole, steps)
    if by_the_release:
        as_the_release_stored(lora)
    train(whole, steps=2, lora_rank=None, ckpt_max_keep=2)
    assert not np.array_equal(run.open_run(whole).read(UNADAPTED), WEIGHTS[UNADAPTED])
    assert evaluate(lora) == {0: FIRST_SUM, 1: FIRST_SUM, 2: FIRST_SUM}


def test_starting_weights_are_the_real_ones_or_are_left_out(tmp_path, evaluate):
    train(first := tmp_path / "first", lora_rank=None)
    train(second := tmp_path / "second", first, lora_rank=None)
    train(first, steps=2, lora_rank=None, ckpt_max_keep=2)
    train(second, first, steps=2, lora_rank=None)
    assert evaluate(second)[0] == FIRST_SUM
    shutil.rmtree(run.checkpoint_path(first, 1))
    assert list(evaluate(second)) == [2]
    assert json.loads((second / "evaluation/evaluation.json").read_text())["results"][0]["change"] is None


def test_the_start_of_an_older_run_is_left_out_once_its_source_has_gone_on(tmp_path, evaluate):
    train(first := tmp_path / "first", lora_rank=None)
    train(second := tmp_path / "second", first, lora_rank=None)
    as_the_release_stored(second)
    assert list(evaluate(second)) == [0, 1]
    train(first, steps=2, lora_rank=None)
    assert list(evaluate(second)) == [1]


def test_a_run_is_evaluated_from_another_working_folder(tmp_path, evaluate, monkeypatch):
    monkeypatch.chdir(PIPELINE.parent)
    train(tmp_path / "lora", model_path=f"./{PIPELINE.name}")
    monkeypatch.chdir(tmp_path)
    assert evaluate(tmp_path / "lora") == {0: FIRST_SUM, 1: FIRST_SUM}


def test_an_older_run_is_evaluated_under_the_rules_that_it_began_with(tmp_path):
    train(output := tmp_path / "run")
    path = run.checkpoint_path(output, 1) / run.RECORD
    record = json.loads(path.read_text())
    assert record["config"]["data"].pop("small_clips") != "drop"
    path.write_text(json.dumps(run.sealed(record)))
    assert open_subject(output, EvaluateConfig()).config.data.small_clips == "drop"


def evaluated_together(tmp_path, first, second):
    for name, changes in (("a", first), ("b", second)):
        train(tmp_path / name, **changes)
    config = EvaluateConfig(evaluation={"val_csv_path": str(tmp_path / "table.csv")})
    return evaluation.evaluate([tmp_path / "a", tmp_path / "b"], config)


def test_all_runs_are_sampled_with_the_first_ones_settings(tmp_path, evaluate, monkeypatch):
    used, samples = set(), Scorer.samples
    monkeypatch.setattr(Scorer, "inputs", lambda _: NO_INPUTS)
    monkeypatch.setattr(
        Scorer, "samples", lambda own, *_: used.add(own.previews.job.generations[0].settings) or samples()
    )
    first = {"preview_size": (5, 32, 32), "preview_steps": 3, "preview_guidance_scale": 2}
    evaluated_together(tmp_path, first, {"preview_size": (9, 32, 64), "preview_steps": 7})
    assert [(each.shape, each.steps, each.guidance) for each in used] == [((5, 32, 32), 3, 2)]


@pytest.mark.parametrize(("changes", "groups"), [({"flow_shift": 8}, {0}), ({"first_frame_probability": 1}, {0, 1})])
def test_runs_share_noised_clips_only_if_their_networks_are_told_the_same(
    tmp_path, evaluate, monkeypatch, changes, groups
):
    monkeypatch.setattr(Scorer, "inputs", lambda _: NO_INPUTS)
    monkeypatch.setattr(Folder, "index", {"expand_timesteps": True})
    assert {result.group for result in evaluated_together(tmp_path, changes, {})} == groups
