"""`distill` makes a run's config of its teacher, reads its prompts, and refuses what it cannot do."""

import json
import logging
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from mindone_opensora import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, flat_settings, read_layers, resolve_training
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.items import Items
from mindone_opensora.data.losses import require_most_of_each_table
from mindone_opensora.families.opensora import stdit2, stdit3
from mindone_opensora.training.objectives.objective import open_objective, open_training_set
from mindone_opensora.training.prompt_loader import PromptLoader
from tests import saved_runs
from tests.distributed.jobs import TABLE
from tests.everyday import PIPELINE, odd_lora, pair_of_experts
from tests.small_models import ENCODERS, write_model
from tests.unit.test_datasets import fill_folder
from tests.unit.test_few_steps import settings_of


@pytest.fixture
def settings(script):
    def of(flags, *words):
        printed = script("distill", f"--print_config {flags}", *words).out
        return flat_settings(resolve_training([Layer("Printed", yaml.safe_load(printed))]), mode="json")

    return of


def config_of(**changes):
    own = {"family": "wan", "model_path": str(PIPELINE), "image_size": [16, 32], "num_frames": 1} | changes
    return resolve_training(
        [*read_layers("distillation/base"), Layer("The test", json.loads(json.dumps(own, default=str)))]
    )


def test_a_pipeline_brings_its_family_its_encoders_and_its_size(settings):
    found = settings("--steps 3 --ckpt_path", PIPELINE)
    assert (found["family"], found["objective"], found["model_path"]) == ("wan", "distillation", str(PIPELINE))
    assert (found["steps"], found["train_steps"], found["lora_rank"], found["max_grad_norm"]) == (3, 5000, 64, 10)
    assert (found["num_frames"], found["image_size"], found["target_fps"]) == (81, [480, 832], 16)


def test_a_config_goes_before_the_recipe_and_a_flag_before_all(settings, tmp_path):
    (tmp_path / "mine.yaml").write_text("lora_rank: 8\nimage_size: [32, 64]\nnum_frames: 9\n")
    found = settings("--num_frames 5 --ckpt_path", PIPELINE, "-c", tmp_path / "mine.yaml")
    assert (found["lora_rank"], found["image_size"], found["num_frames"]) == (8, [32, 64], 5)


def test_an_export_brings_what_its_run_remembers(settings, tmp_path):
    record = ENCODERS | {"num_frames": "9", "image_size": [16, 24], "fps": 8, "use_timestep_transform": False}
    found = settings("--ckpt_path", write_model(stdit3.PRESETS, tmp_path / "model", sampling_defaults=record))
    assert (found["family"], found["num_frames"], found["target_fps"]) == ("opensora-v1-2", 9, 8)
    assert (found["vae_checkpoint"], found["use_timestep_transform"]) == ("random:tiny", False)


def test_a_lora_run_brings_its_model_and_its_loras_even_if_they_have_gone(settings, tmp_path):
    model = shutil.copytree(PIPELINE / "transformer", tmp_path / "model")
    style = odd_lora(tmp_path / "style.safetensors")
    saved_runs.train(run := tmp_path / "run", model, base_lora_path=str(style), base_lora_strength=0.5)
    assert settings("--ckpt_path", run)["pretrained_model_path"] == str(model)
    shutil.rmtree(model)
    style.unlink()
    found = settings("--lora_strength 0.7 --ckpt_path", run)
    assert (found["pretrained_model_path"], found["base_lora_strength"]) == (str(run / "lora_base"), [0.5, 0.7])
    assert found["base_lora_path"] == [*map(str, run.glob("start_loras/*")), str(run / "checkpoints/step-00000001")]


def test_a_lora_for_the_second_expert_stays_with_it(settings, tmp_path):
    pair, boat = pair_of_experts(tmp_path / "pair"), odd_lora(tmp_path / "boat.safetensors")
    found = settings("--ckpt_path", pair, "--lora_path_2", boat)
    loras = open_objective(resolve_training([Layer("The test", found)])).start_loras
    assert {side: [each.origin for each, _ in own.merged] for side, own in loras.items()} == {
        "high": [],
        "low": [str(boat)],
    }


def test_a_lora_run_as_the_second_expert_brings_its_lora(settings, tmp_path):
    pair = pair_of_experts(tmp_path / "pair")
    saved_runs.train(run := tmp_path / "run", model_path=str(pair), expert="low", trigger_word="sks")
    found = settings("--ckpt_path", pair / "transformer", "--ckpt_path_2", run, "--model_path", pair)
    assert (found["base_lora_path"], found["base_lora_path_2"]) == ([], [str(run / "checkpoints/step-00000001")])
    assert found["pretrained_model_path_2"] == str(pair / "transformer_2")


def test_the_student_practises_its_teachers_trigger_word_and_score(settings, tmp_path):
    saved_runs.train(run := tmp_path / "run", trigger_word="sks")
    assert settings("--ckpt_path", run)["trigger_word"] == "sks"
    assert settings("--trigger_word None --ckpt_path", run)["trigger_word"] is None
    (tmp_path / "prompts.txt").write_text("a kite")
    found = settings(
        "--prompt_path", tmp_path / "prompts.txt", "--ckpt_path", write_model(stdit3.PRESETS, tmp_path / "m")
    )
    config = resolve_training([Layer("The test", found | ENCODERS)])
    assert open_training_set(config).captions == ["a kite aesthetic score: 6.5."]
    assert open_objective(config).record_at(BatchShape(1, 1, 16, 16))["aes"] == 6.5


@pytest.mark.parametrize("how", ["base_lora_path", "initial_lora_path", "in full"])
def test_a_run_on_distilled_weights_keeps_their_steps_and_warns(how, tmp_path, caplog):
    speed_up = str(odd_lora(tmp_path / "lightx2v.safetensors"))
    own = {"base_lora_path": speed_up, "lora_rank": None} if how == "in full" else {how: speed_up}
    with caplog.at_level(logging.WARNING, "mindone_opensora"):
        for steps in (1, 2):
            saved_runs.train(tmp_path / "run", steps=steps, **own)
    assert "undoes a distillation" in caplog.text and settings_of(tmp_path / "run").steps == 4


def test_a_table_may_lose_as_many_rows_as_the_run_allows():
    config = config_of(csv_path=TABLE, max_lost_share=0.4)
    prompts = open_training_set(config)
    require_most_of_each_table(Items(prompts, config.data))
    assert len(prompts.rejected) > len(prompts) / 9


def test_the_5b_starts_from_its_share_of_a_tables_clips_and_a_bad_one_is_replaced(tmp_path):
    fill_folder(tmp_path / "clips", [1] * 19, "a {}")
    own = {"family": "wan", "csv_path": str(tmp_path / "clips"), "first_frame_probability": 0.5, "num_frames": 5}
    layers = [*read_layers("wan/tiny-ti2v"), *read_layers("distillation/base")]
    config = resolve_training([*layers, Layer("The test", own | {"image_size": [32, 32]})])
    prompts, model = open_training_set(config), open_objective(config).model
    with_files = partial(prompts.with_files, model=model, folder=tmp_path / "run")
    started = [row for row, request in enumerate(prompts.requests) if with_files(request).references]
    assert 4 < len(started) < 15
    prompts.footage.path(bad := started[0]).write_bytes(b"cut short")
    loader = PromptLoader(prompts, SimpleNamespace(read=len), with_files, ahead=0)
    (batch,) = loader.load([MicroBatch(0, 0, (5, 32, 32), (bad,))])
    assert (batch.clips, list(dict(batch.failures))) == ((bad + 1,), [prompts.names[bad]])


def test_a_teacher_that_cannot_teach_is_refused(script, tmp_path):
    def error(*words):
        return script("distill", "--output_path", tmp_path / "out", "--prompt_path", prompts, *words, status=2).err

    (prompts := tmp_path / "prompts.txt").write_text("a kite")
    (tmp_path / "mine.yaml").write_text("base_lora_path: style.safetensors")
    assert "There is no teacher" in error() and "There is no teacher" in error("--model_path", PIPELINE)
    assert "would replace a part of the teacher" in error("--ckpt_path", PIPELINE, "--base_lora_path", "x")
    assert "Give its LoRAs as lora_path" in error("--ckpt_path", PIPELINE, "-c", tmp_path / "mine.yaml")
    assert "there is no ckpt_path" in error("--lora_path", "x")
    assert "Only a flow" in error("--ckpt_path", write_model(stdit2.PRESETS, tmp_path / "model"))
    assert "distilled already" in error(
        "--ckpt_path", PIPELINE, "--lora_path", odd_lora(tmp_path / "lightx2v.safetensors")
    )
    assert "another family" in error("--ckpt_path", PIPELINE, "-c", "opensora-v1-2/tiny")
    assert "less than or equal to 16" in error("--ckpt_path", PIPELINE, "--steps", "1000")
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert": "high"}, "without the other"),
        ({"val_csv_path": "x"}, "no loss tells"),
        ({"initial_lora_path": "x"}, "begins as its teacher"),
        ({"high_noise_steps": 10}, "has no experts"),
        ({"lora_rank": None}, "have no rank"),
        ({"expert": "both", "sampler": "renoise"}, "without new noise"),
        ({"expert": "both", "steps": 1}, "a step each"),
        ({"expert": "both", "train_steps": 9}, "at least 5 updates"),
        ({"expert": "both", "sigmas": [1, 0.99]}, "no level to score"),
    ],
)
def test_settings_that_cannot_apply_are_refused(changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        open_objective(config_of(model_path=pair_of_experts(tmp_path / "pair"), **changes))


def test_a_twentieth_of_the_prompts_is_held_out_with_all_of_its_rows(tmp_path):
    rows = [f"[trigger] number {number},{TABLE.parent}/clips/still.png" for number in range(45)]
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt,image_path", *rows, *rows]))
    prompts = open_training_set(config_of(prompt_path=tmp_path / "prompts.csv", trigger_word="sks"))
    assert (len(prompts), len(prompts.held_out), prompts.captions[0][:10]) == (86, 2, "sks number")
    assert {each.prompt for each in prompts.held_out}.isdisjoint(prompts.captions)
    assert all(each.references[0].name == "still.png" for each in prompts.requests)
    with pytest.raises(UserError, match=r"Row 2 of .* trigger_word is not set"):
        open_training_set(config_of(prompt_path=tmp_path / "prompts.csv"))
    with pytest.raises(UserError, match="There are no prompts"):
        open_training_set(config_of())


def test_plan_gives_hours_and_memory_without_weights(script, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"prompt {number}" for number in range(100)))
    own = json.loads(script("plan", "--json -c wan/2.1-t2v-1.3b-distill --prompt_path", tmp_path / "prompts.txt").out)
    flags = "--json -c wan/2.1-t2v-1.3b-lora --image_size 480 832 --lora_rank 64"
    (lora,), (student,) = json.loads(script("plan", flags).out)["buckets"], own["buckets"]
    assert lora["peak_gib"] + 1 < student["peak_gib"] < 24 and own["encoders"] == []
    assert 8 < 5 * student["estimated_seconds"] / lora["estimated_seconds"] < 12  # a cycle, in ordinary steps
    assert own["job"]["estimated_hours"] == pytest.approx(5000 * student["estimated_seconds"] / 3600, rel=0.01)
    assert json.loads(script("plan", "--json --steps 2 --ckpt_path", PIPELINE).out)["buckets"][0]["shape"] == [
        81,
        480,
        832,
    ]
