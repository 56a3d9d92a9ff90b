"""A condition and an objective that edit no shared file train, resume, cache and sample."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from mindone_opensora import read_clip, save_video
from mindone_opensora.weights.run import Checkpoint, checkpoint_path
from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, STEPS, Job, assert_equivalent, assert_identical, logged, tensors_of
from tests.virtual_card.cards import latents_in, relative_error

TOYS = Path(__file__).with_name("plugin")
VARIABLES = {"PYTHONPATH": os.pathsep.join(map(str, (jobs.ROOT, jobs.PLUGIN, TOYS)))}
CLIPS, FRAMES, SIDE = 4, 5, 32
TOY = yaml.safe_load((jobs.PLUGIN / "toy_family/tiny.yaml").read_text())
TOY |= {"device_target": "CPU", "cpu_threads": 1, "num_parallel_workers": 1, "optim_eps": 1e-6, "use_ema": False}
TOY |= {"image_size": [SIDE, SIDE], "num_frames": FRAMES, "train_steps": STEPS, "ckpt_save_steps": MIDWAY}
SAMPLING = {"device_target": "CPU", "cpu_threads": 1, "sampling_steps": 3, "save_latent": True}
PREVIEWS = {"preview_prompts": ["a"], "preview_steps": 3}

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("toys")


def with_toys(launch):
    return lambda command: [(words, VARIABLES) for words, _ in launch(command)]


def write_noise(path, seed):
    blocks = np.random.default_rng(seed).integers(256, size=(3 * FRAMES, 4, 4, 3), dtype=np.uint8)
    save_video(blocks.repeat(SIDE // 4, 1).repeat(SIDE // 4, 2), path)


def write_table(path, guides):
    rows = [f"clip{n}.mp4,clip {n},{guide}" for n, guide in enumerate(guides)]
    path.write_text("\n".join(["path,text,Guide", "gone.mp4,a row that is left out,", *rows]))
    return str(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    for number in range(CLIPS):
        write_noise(folder / f"clip{number}.mp4", number)
        write_noise(folder / f"guide{number}.mp4", CLIPS + number)
    write_table(folder / "table.csv", [f"guide{n}.mp4" for n in range(CLIPS)])
    return folder


@pytest.fixture(scope="module")
def guided(data, tmp_path_factory):
    job, table = Job(tmp_path_factory.mktemp("guided"), ["no_zeros"]), str(data / "table.csv")
    own = TOY | {"family": "guided-toy", "csv_path": table}
    cached = own | {"cache_folder": str(job.folder / "cache"), "cache_dtype": "fp32"}
    midway = checkpoint_path(job.folder / "whole", MIDWAY)
    job.add("whole", "train", own | {"val_csv_path": table, "val_batches": 1, "num_eval_timesteps": 1})
    job.add("resumed", "train", own | {"resume": str(midway)})
    job.add("filled", "cache", cached)
    job.add("cached", "train", cached)

    copy = shutil.copytree(data, job.folder / "copy")
    write_noise(copy / "guide1.mp4", 100)
    changed = cached | {"csv_path": str(copy / "table.csv")}
    job.add("stale", "train", changed)
    job.add("refilled", "cache", changed)
    job.add("changed", "train", changed)
    swapped = write_table(data / "swapped.csv", [f"guide{n}.mp4" for n in reversed(range(CLIPS))])
    job.add("swapped", "train", own | {"csv_path": swapped, "resume": str(midway)})
    job.add("missing", "train", own | {"csv_path": write_table(data / "missing.csv", ["guide0.mp4", "", "x", "x"])})
    for name, guide in (("first", "guide0"), ("again", "guide0"), ("second", "guide1")):
        prompt = "a" + json.dumps({"guide": str(data / f"{guide}.mp4")})
        job.add(name, "sample", SAMPLING | {"ckpt_path": job.folder / "whole", "captions": [prompt]})
    return job.run(with_toys(jobs.alone))


def tutoring(data, folder):
    plain = TOY | {"csv_path": str(data / "table.csv"), "cache_folder": str(folder / "cache")}
    lora = plain | {"pretrained_model_path": str(folder / "base"), "lora_rank": 2}
    return plain, lora, lora | {"objective": "tutoring", "gradient_accumulation_steps": 2}


@pytest.fixture(scope="module")
def tutored(data, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("tutored"))
    plain, lora, own = tutoring(data, job.folder)
    job.add("base", "train", plain | {"cache_folder": None})
    job.add("filled", "cache", own)
    job.add("whole", "train", own)
    job.add("resumed", "train", own | PREVIEWS | {"resume": str(checkpoint_path(job.folder / "whole", MIDWAY))})
    job.add("plain", "train", lora | {"gradient_accumulation_steps": 2})
    job.add("no-teacher", "train", own | {"teacher_share": 0, "critic_rate": 1e-2})
    job.add("teacher-alone", "train", own | {"teacher_share": 1, "train_steps": 1})
    job.add("changed", "train", own | {"teacher_share": 0.1, "train_steps": 9, "resume": str(job.folder / "whole")})
    for name in ("whole", "base"):
        job.add(f"{name}-sample", "sample", SAMPLING | {"ckpt_path": job.folder / name, "captions": ["a"]})
    return job.run(with_toys(jobs.alone))


@pytest.mark.parametrize("name", ["toy_condition.py", "toy_objective.py"])
def test_each_is_short(name):
    assert len((TOYS / name).read_text().splitlines()) < 80


@slow
def test_the_condition_resumes_bit_for_bit_and_trains_the_same_from_a_cache(guided):
    assert_identical(guided / "resumed", guided / "whole", first=MIDWAY + 1)
    assert_equivalent(guided / "cached", guided / "whole")


@slow
def test_a_changed_file_of_the_condition_is_cached_again_and_changes_that_clip_alone(guided):
    assert "'clip1.mp4' are missing, stale or damaged" in guided.report("stale")["error"]
    assert [guided.report(name)["result"]["latents_written"] for name in ("filled", "refilled")] == [CLIPS, 1]
    assert logged(guided / "changed", "loss") != logged(guided / "cached", "loss")


@slow
def test_other_or_missing_files_in_the_column_are_refused(guided):
    assert "names other files beside its clips" in guided.report("swapped")["error"]
    assert "the guide of clip1.mp4 is '', which is no file" in guided.report("missing")["error"]


@slow
def test_a_sample_follows_the_conditions_file(guided, data):
    first, again, second = (latents_in(guided / name) for name in ("first", "again", "second"))
    assert np.array_equal(first, again) and relative_error(second, first) > 1e-3
    assert json.loads((guided / "second" / "000-a.json").read_text())["guide"] == str(data / "guide1.mp4")


@slow
def test_a_sample_without_the_conditions_file_is_refused(guided, tmp_path):
    command = [sys.executable, "-m", "mindone_opensora", "sample", "--ckpt_path", guided / "whole", "--captions", "a"]
    done = subprocess.run(command, env=jobs.environment(**VARIABLES), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "needs guide with each prompt" in done.stderr


@slow
def test_the_objective_resumes_bit_for_bit_with_both_optimizers(tutored):
    assert_identical(tutored / "resumed", tutored / "whole", first=MIDWAY + 1)
    entries = Checkpoint(checkpoint_path(tutored / "whole", STEPS)).record["objectives"]
    assert {name: entry["updates"] for name, entry in entries.items()} == {"denoiser": STEPS, "critic": STEPS // 2}
    assert all(".lora_" in name for entry in entries.values() for name in entry["shapes"])  # the base is not saved
    assert "teacher_share was 0.5 and is 0.1" in tutored.report("changed")["error"]


@slow
def test_adapters_that_are_switched_off_change_nothing(tutored):
    """Without a teacher the student is a plain LoRA, whatever the critic learns. A new student is its teacher."""
    weights = tensors_of(tutored / "no-teacher", MIDWAY)["weights"]
    assert any(values.any() for (owner, name), values in weights.items() if owner == "critic" and "lora_B" in name)
    np.testing.assert_allclose(logged(tutored / "no-teacher", "loss"), logged(tutored / "plain", "loss"), rtol=1e-5)
    assert logged(tutored / "teacher-alone", "loss")[0] < 1e-10 < logged(tutored / "whole", "loss")[0]


@slow
def test_each_trained_network_has_its_own_rate(tutored):
    """The critic has had one update, so its zeros have become Adam's first step."""
    for run, rate in (("whole", 1e-4), ("no-teacher", 1e-2)):
        state = tensors_of(tutored / run, MIDWAY)
        keys = [(owner, name) for owner, name in state["weights"] if owner == "critic" and "lora_B" in name]
        moved, moments = (np.concatenate([state[slot][key] for key in keys]) for slot in ("weights", "exp_avg"))
        gradients = moments / (1 - 0.9)
        assert np.abs(moved).max() > rate / 2
        np.testing.assert_allclose(moved, -rate * gradients / (np.abs(gradients) + TOY["optim_eps"]), rtol=1e-3)


@slow
def test_the_objectives_run_samples_its_student_as_its_preview_shows(tutored):
    student, base = (latents_in(tutored / f"{name}-sample") for name in ("whole", "base"))
    assert relative_error(student, base) > 1e-3
    preview = read_clip(tutored / "resumed" / f"previews/step-{STEPS:08d}/000.mp4").astype(int)
    student, base = (read_clip(tutored / f"{name}-sample" / "000-a.mp4") for name in ("whole", "base"))
    assert np.abs(preview - student).mean() < np.abs(preview - base).mean() / 2


@slow
def test_two_ranks_with_zero_3_make_the_same_run_of_the_objective(tutored, data, tmp_path):
    job, own = Job(tmp_path), tutoring(data, tutored.folder)[-1]
    job.add("split", "train", own | {"zero_stage": 3, "use_recompute": True, "gradient_accumulation_steps": 1})
    assert_equivalent(job.run(with_toys(jobs.mpirun(2))) / "split", tutored / "whole")
