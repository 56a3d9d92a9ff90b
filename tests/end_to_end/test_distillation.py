"""`distill` as a run: a teacher of two experts with LoRAs, from its command to its files and its evaluation."""

import json
import shutil
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import yaml
from safetensors import safe_open

from mindone_opensora import Pipeline, UserError, read_clip, save_video
from mindone_opensora.backend.graph import Graph
from mindone_opensora.cli.main import main
from mindone_opensora.config.load import Layer, dump, resolve_training
from mindone_opensora.diffusion.loss import Denoiser
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.run import Checkpoint, checkpoint_path
from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, STEPS, Job, assert_equivalent, assert_identical, logged, tensors_of
from tests.everyday import odd_lora, pair_of_experts
from tests.virtual_card.cards import assert_follows, cards, largest_gap, needs_the_card

pytestmark = pytest.mark.slow
# The high-noise student learns at the second update, and the low-noise one at the fourth.
FLAGS = f"--train_steps {STEPS} --critic_updates 2 --ckpt_save_steps 1 --ckpt_max_keep {STEPS} --lora_rank 2"
FLAGS += " --image_size 16 32 --num_frames 5 --start_learning_rate 0.02 --critic_learning_rate 0.01 --optim_eps 1e-6"
FLAGS += " --cpu_threads 1 --device_target CPU --compile_cache False --gradient_accumulation_steps 2"
FLAGS += " --use_recompute False --negative_prompt b"


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    pair_of_experts(folder / "pair")
    for seed, name in enumerate(("kite", "boat")):
        odd_lora(folder / f"{name}.safetensors", seed)
    (folder / "prompts.txt").write_text("\n".join(f"a {first} {second}" for first in "cdefg" for second in "hijk"))
    return folder


def teacher(given):
    loras = {"lora_path": given / "kite.safetensors", "lora_path_2": given / "boat.safetensors"}
    return loras | {"lora_strength": 0.8, "lora_strength_2": 0.5}


@pytest.fixture(scope="module")
def graphs():
    return []


@pytest.fixture(scope="module")
def done(given, graphs, tmp_path_factory, graph_mode):
    run = tmp_path_factory.mktemp("distilled") / "student"
    named = teacher(given) | {"ckpt_path": given / "pair", "prompt_path": given / "prompts.txt", "output_path": run}
    words = [word for name, value in named.items() for word in (f"--{name}", str(value))]
    make = Graph.__init__
    with patch.object(
        Graph, "__init__", lambda graph, *given, **more: graphs.append(graph) or make(graph, *given, **more)
    ):
        assert main(["distill", *FLAGS.split(), *words, "--preview_prompts", "a kite"]) == 0
    return run


def again(done, job, name, **changes):
    stored = Layer("The run", yaml.safe_load((done / "config.yaml").read_text()))
    own = {"output_path": str(job.folder / name), "preview_prompts": []} | changes
    job.add(name, "train", yaml.safe_load(dump(resolve_training([stored, Layer("The test", own)]), flat=True)))


@pytest.fixture(scope="module")
def pipeline(given, graph_mode):
    return Pipeline.from_pretrained(given / "pair", height=16, width=32, num_frames=5, cpu_threads=1)


def test_each_update_changes_its_own_adapters_alone(done):
    states = [tensors_of(done, step)["weights"] for step in range(1, STEPS + 1)]
    changed = [
        {owner for (owner, name), values in later.items() if not np.array_equal(values, earlier[owner, name])}
        for earlier, later in pairwise(states)
    ]
    assert changed == [{"high", "high_critic"}, {"low_critic"}, {"low", "low_critic"}, {"low_critic"}]
    assert [value is not None for value in logged(done, "loss")] == [False, True, False, True, False]
    entries = Checkpoint(checkpoint_path(done, STEPS)).record["objectives"]
    assert all(".lora_" in name for entry in entries.values() for name in entry["shapes"])


def test_mindspore_compiles_three_graphs_of_the_denoiser_for_training_both_experts(done, graphs):
    own = (each for each in graphs if any(isinstance(cell, Denoiser) for _, cell in each.cell.cells_and_names()))
    compiled = sorted(graph.title for graph in own for _ in graph.cell.compile_cache)
    assert compiled == [
        "the denoiser",
        "the forward pass",
        "the training step",
        "the training step",
    ]  # and the preview's


def test_it_resumes_exactly_in_the_middle_of_a_cycle_and_however_often_the_experts_change(done, tmp_path):
    job = Job(tmp_path)
    again(done, job, "resumed", resume=str(checkpoint_path(done, MIDWAY)), expert_turn=1, accept_changes=True)
    assert_identical(job.run(jobs.alone) / "resumed", done, MIDWAY + 1)


def test_the_run_and_its_files_are_sampled_as_its_preview_without_a_flag(done, pipeline, given, script, tmp_path):
    script("sample", "--cpu_threads 1 --captions", "a kite", "--ckpt_path", done, "--output_path", tmp_path / "out")
    record = json.loads((tmp_path / "out/000-a-kite.json").read_text())
    assert (record["schedule"], record["sampler"], record["guidance"]) == ("student", "euler", 1)
    assert record["sigmas"] == pytest.approx([1, 0.9375, 5 / 6, 0.625]) and 833.4 < record["boundary"] < 937.5
    first, last = (read_clip(done / f"previews/step-{step:08d}/000.mp4").astype(int) for step in (0, STEPS))
    sampled = read_clip(tmp_path / "out/000-a-kite.mp4")
    assert np.abs(sampled - last).mean() < 0.1 * np.abs(sampled - first).mean()

    script("convert", "--layout comfyui", done, tmp_path / "file.safetensors")
    for side in ("high", "low"):
        file = tmp_path / f"file_{side}_noise.safetensors"
        whole = open_model(done / side)
        base = open_model(given / f"pair/transformer{'_2' * (side == 'low')}")
        joined = open_model(base.origin, file)
        assert all(np.allclose(joined.read(name), whole.read(name), atol=1e-6) for name in whole.shapes)
        assert not np.allclose(base.read("proj_out.weight"), whole.read("proj_out.weight"), atol=1e-3)
        assert "noise levels 1, 0.9375" in safe_open(file, "numpy").metadata()["modelspec.usage_hint"]
    exact = pipeline("a kite", lora_path=sorted(tmp_path.glob("file_*")))
    rounded = pipeline("a kite", lora_path=sorted(done.glob(f"loras/*{STEPS}_*")))
    with pytest.raises(UserError, match="would count twice"):
        pipeline("a kite", lora_path=[given / "kite.safetensors", *sorted(tmp_path.glob("file_*"))])
    assert np.abs(exact.astype(int) - rounded).mean() < 1 < np.abs(exact.astype(int) - pipeline("a kite")).mean()


def test_evaluate_sets_it_beside_its_teacher_on_a_prompt_that_it_never_saw(done, pipeline, given, script, tmp_path):
    printed = script("evaluate", "--max_checkpoints 1 --sampling_steps 6 --num_samples 2 --cpu_threads 1", done)
    found = json.loads((done / "evaluation/evaluation.json").read_text())
    of_teacher, of_student = found["results"]
    assert (of_teacher["passes"], of_student["passes"], found["prompts_trained_on"]) == (12, 4, 0)
    (own,) = of_teacher["prompts"]
    assert own["prompt"] in (given / "prompts.txt").read_text().splitlines() and "variety" in printed.out
    assert of_student["share_of_teacher"]["variety"] == pytest.approx(of_student["variety"] / own["variety"])
    options = {"sampling_steps": 6, "guidance_scale": 3, "negative_prompt": "b", "num_samples": 2}
    expected = pipeline(own["prompt"], **teacher(given), **options)
    assert own["saturation"] == pytest.approx(100 * np.ptp(expected, axis=-1).mean() / 255, rel=1e-3)
    assert all(
        (done / "evaluation" / file).is_file() for row in found["results"] for file in row["prompts"][0]["files"]
    )
    assert str(done.parent) not in (done / "evaluation/index.html").read_text()
    script("report", "", done)
    assert "high_critic_loss" in (done / "report.html").read_text()


@pytest.mark.long
def test_a_teacher_without_guidance_gives_a_new_student_nothing_to_learn(done, tmp_path):
    job = Job(tmp_path)
    for name, guidance in (("unguided", 1), ("guided", 3)):
        again(done, job, name, guidance_scale=guidance, critic_updates=1, train_steps=2)
    job.run(jobs.alone)
    assert logged(job / "unguided", "grad_norm") == logged(job / "unguided", "loss") == [0, 0]
    assert min(logged(job / "guided", "grad_norm")) > 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["i2v", "ti2v"])
def test_image_to_video_learns_from_its_images_and_is_evaluated_after_a_move(kind, script, tmp_path, graph_mode):
    """The images are wider than the videos."""
    pytest.importorskip("tests.wan_pipelines").saved(kind, tmp_path / "teacher")
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        for number in range(20):
            pixels = np.random.default_rng([ord(name), number]).integers(256, size=(1, 4, 12, 3), dtype=np.uint8)
            save_video(pixels.repeat(8, 1).repeat(8, 2), tmp_path / name / f"{number}.png")
        rows = [f"a {'c' * number},{number}.png" for number in range(20)]
        (tmp_path / name / "prompts.csv").write_text("\n".join(["prompt,image_path", *rows]))
        flags = (
            "--train_steps 1 --critic_updates 1 --lora_rank 2 --image_size 32 32 --num_frames 5 --use_recompute False"
        )
        paths = ("--prompt_path", tmp_path / name / "prompts.csv", "--output_path", tmp_path / f"run-{name}")
        script("distill", flags, "--ckpt_path", tmp_path / "teacher", *paths)
    assert logged(tmp_path / "run-a", "loss") != logged(tmp_path / "run-b", "loss")
    shutil.rmtree(tmp_path / "a")
    run = (tmp_path / "run-a").rename(tmp_path / "moved")
    script("evaluate", "--sampling_steps 2 --num_samples 2", run)
    script(
        "sample", "--prompt_path", run / "held_out_prompts.jsonl", "--ckpt_path", run, "--output_path", tmp_path / "out"
    )
    evaluated, sampled = read_clip(run / "evaluation/run-1-step-00000001/000.mp4"), next(tmp_path.glob("out/*.mp4"))
    assert np.abs(evaluated.astype(int) - read_clip(sampled)).max() <= 1


@pytest.mark.long
def test_it_goes_on_after_its_teachers_loras_are_gone(done, script, tmp_path):
    run = shutil.copytree(done, tmp_path / "moved", symlinks=True)
    words = ("-c", run / "config.yaml", "--output_path", run, "--base_lora_path", tmp_path / "gone.safetensors")
    script("distill", "--resume auto --train_steps 12", *words)
    assert [step for step, loss in enumerate(logged(run, "low_loss"), 1) if loss] == [4, 6, 8, 10, 12]


@pytest.mark.long
@pytest.mark.parametrize("stage", [0, 3])
def test_two_ranks_make_the_same_run(done, tmp_path, stage):
    job = Job(tmp_path, ["small_shards"])
    again(done, job, "split", zero_stage=stage, gradient_accumulation_steps=1, use_recompute=bool(stage))
    assert_equivalent(job.run(jobs.mpirun(2)) / "split", done)


@pytest.mark.long
@needs_the_card
def test_on_the_virtual_card_each_adapters_gradients_follow_the_cpu(done, tmp_path):
    """All adapters start from drawn values, so that each of their matrices has a gradient."""
    folders = [tmp_path / name for name in ("cpu", "card")]
    for folder, launch, device in zip(folders, (jobs.alone, cards(1)), ("CPU", "Ascend"), strict=True):
        folder.mkdir()
        job = Job(folder, ["no_zeros"])
        slowly = {"start_learning_rate": 1e-4, "critic_learning_rate": 1e-4, "ckpt_save_steps": None}
        again(done, job, "run", device_target=device, use_recompute=True, **slowly)
        job.run(launch)
    assert_follows(folders[1] / "run", folders[0] / "run")
    assert largest_gap(folders[1] / "run", folders[0] / "run", "low_critic_loss") < 0.02
