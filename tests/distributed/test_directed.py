"""VACE and last frames as whole jobs: caches, resuming, ranks, `evaluate`, and the virtual card."""

import json
from functools import cached_property

import numpy as np
import pytest
import yaml

from mindone_opensora import read_clip
from mindone_opensora.config.load import Layer, dump, read_layers, resolve_training
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from mindone_opensora.weights.run import checkpoint_path
from mindone_opensora.weights.sources import open_weights
from tests.conformance.cases import TRAINING, TWICE
from tests.directed_clips import ROWS, write_directed
from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, STEPS, TOLERANCE, Job, assert_equivalent, assert_identical, logged
from tests.no_zeros import no_zeros
from tests.virtual_card.cards import assert_follows, cards, latents_in, needs_the_card, on_card, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("directed")]
long = pytest.mark.long
SIZE = {"num_frames": 9, "image_size": [16, 48]}  # which two ranks cannot always share evenly
SHARED = {"sequence_parallel_shards": 2}


class Runs:
    def __init__(self, folder):
        self.folder, self.table = folder, write_directed(folder)
        self.cached = {"cache_folder": str(folder / "cache"), "cache_dtype": "fp32"}
        (folder / "prompts.csv").write_text("\n".join(ROWS[:2]))

    def job(self, name):
        (self.folder / name).mkdir()
        return Job(self.folder / name, ["no_zeros"])

    def settings(self, base="wan/tiny-vace", **changes):
        own = SIZE | TWICE | {"csv_path": self.table, "views_per_clip": 1} | changes
        own |= {"made_controls": ["edges", "inpaint"]} if "vace" in base or "new_branch_layers" in own else {}
        config = resolve_training([*read_layers(base), Layer("The suite", TRAINING), Layer("The test", own)])
        return yaml.safe_load(dump(config, flat=True))

    def train(self, job, name, base="wan/tiny-vace", **changes):
        job.add(name, "train", self.settings(base, output_path=str(job.folder / name), **changes))

    def sample(self, job, name, **changes):
        files = {"video": "pose.mp4", "mask": "moving.mp4", "reference_images": ["tall.png", "wide.png"]}
        settings = {name: [str(self.folder / each) for each in np.atleast_1d(own)] for name, own in files.items()}
        settings |= SIZE | {"ckpt_path": self.folder / "alone/whole", "captions": ["a"], "device_target": "CPU"}
        job.add(name, "sample", settings | {"sampling_steps": 16, "fast": True, "use_vae_decode": False} | changes)

    def on_the_whole(self, **changes):
        return {"pretrained_model_path": str(self.alone / "whole"), "branch_only": True} | self.cached | changes

    @cached_property
    def alone(self):
        job = self.job("alone")
        self.train(job, "whole")
        self.sample(job, "sample")
        return job.run(jobs.alone)

    @cached_property
    def further(self):
        job, watched = self.job("further"), {"val_csv_path": self.table, "val_batches": 2, "num_eval_timesteps": 1}
        watched |= {"preview_prompt_path": str(self.folder / "prompts.csv"), "val_steps": STEPS}
        self.train(job, "resumed", resume=str(checkpoint_path(self.alone / "whole", MIDWAY)), **watched)
        self.train(job, "lora", **self.on_the_whole(lora_rank=2))
        self.train(job, "branch", **self.on_the_whole())
        self.train(job, "cached", **self.on_the_whole(resume=str(checkpoint_path(job.folder / "branch", MIDWAY))))
        self.sample(job, "sparse", sparsity=0.5)
        self.sample(job, "int8", int8=True)
        return job.run(jobs.alone)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("directed"))


def test_two_ranks_that_share_samples_with_references_and_read_a_cache_equal_one_without(runs):
    one, job = runs.alone, runs.job("ranks")
    runs.train(job, "split", zero_stage=3, use_recompute=True, **SHARED, **runs.cached)
    runs.sample(job, "sample", **SHARED)
    job.run(jobs.mpirun(2))
    assert_equivalent(job / "split", one / "whole")
    expected = latents_in(one / "sample")
    assert expected.shape[-3:] == (3, 2, 6)
    np.testing.assert_allclose(latents_in(job / "sample"), expected, atol=TOLERANCE * np.abs(expected).max())


@long
def test_it_resumes_bit_for_bit_from_a_cache_and_with_a_validation_and_directed_previews(runs):
    assert_identical(runs.further / "cached", runs.further / "branch", first=MIDWAY + 1)
    resumed = runs.further / "resumed"
    assert_identical(resumed, runs.alone / "whole", first=MIDWAY + 1)
    assert read_clip(resumed / f"previews/step-{STEPS:08d}/000.mp4").shape == (9, 16, 48, 3)


@long
def test_the_branch_alone_learns_as_a_lora_and_in_full(runs):
    before, after = open_weights(runs.alone / "whole"), open_weights(runs.further / "branch", ema=False)
    changed = {name for name in before.shapes if not np.array_equal(before.read(name), after.read(name))}
    assert changed == {name for name in before.shapes if name.startswith("vace_")}
    assert all(name.startswith("vace_blocks.") for name in open_weights(runs.further / "lora").shapes)
    assert min(logged(runs.further / "lora", "grad_norm")) > 0


@long
def test_ranks_with_different_numbers_of_references_make_the_same_lora(runs):
    expected, job = runs.further / "lora", runs.job("replicas")
    runs.train(job, "lora", **runs.on_the_whole(lora_rank=2, gradient_accumulation_steps=1, zero_stage=3))
    assert_equivalent(job.run(jobs.mpirun(2)) / "lora", expected)


@long
def test_the_shortcuts_change_its_samples_a_little(runs):
    for name, most in (("sparse", 0.5), ("int8", 0.05)):
        assert (
            10 * TOLERANCE < relative_error(latents_in(runs.further / name), latents_in(runs.alone / "sample")) < most
        )


@long
def test_evaluate_finds_the_runs_loss_and_directs_its_samples_by_the_held_out_rows(runs, script, tmp_path):
    with no_zeros():
        script("evaluate", "--max_checkpoints 1 --output_path", tmp_path / "a", runs.further / "resumed")
        flags = "--max_checkpoints 1 --val_batches 1 --num_eval_timesteps 1 --val_csv_path"
        script("evaluate", flags, runs.table, "--output_path", tmp_path / "b", runs.further / "lora")
    last = max(json.loads((tmp_path / "a/evaluation.json").read_text())["results"], key=lambda each: each["step"])
    assert last["loss"] == pytest.approx(read_metrics(runs.further / "resumed" / VALIDATION_FILE)[-1]["val_loss"], 1e-4)
    pose = read_clip(runs.folder / "pose.mp4", (16, 48))[0]
    assert np.abs(read_clip(tmp_path / "b/controls/000-video.mkv")[0].astype(int) - pose).mean() < 8


@long
def test_decoding_a_cache_shows_each_clip_beside_its_control_mask_and_references(runs, script, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(runs.settings(cache_folder=str(tmp_path / "cache"))))
    script("cache", "--decode 5 -c", tmp_path / "c.yaml")
    shown = [read_clip(path) for path in sorted(tmp_path.glob("cache/decoded/*.mp4"))]
    assert [each.shape[2] // 48 for each in shown] == [4, 5, 3, 4, 3]
    assert shown[0][:, :, 100:140].min() > 240 and shown[4][:, :, 98:104].min() > 230 > 20 > shown[4][:, :, 116:].max()


@long
@needs_the_card
def test_on_the_virtual_card_in_bf16_vace_and_flf2v_follow_the_cpu(runs):
    cpu, card, last_frames = runs.job("cpu"), runs.job("card"), {"use_controls": False}
    runs.train(cpu, "flf2v", "wan/tiny-flf2v", **last_frames)
    runs.train(card, "flf2v", "wan/tiny-flf2v", **last_frames, device_target="Ascend")
    runs.train(card, "whole", **runs.cached, device_target="Ascend", use_recompute=True)
    runs.train(card, "lora", **runs.on_the_whole(lora_rank=2), device_target="Ascend", use_recompute=True)
    runs.sample(card, "sample", device_target="Ascend")
    expected = {"lora": runs.further / "lora", "whole": runs.alone / "whole", "flf2v": cpu.run(jobs.alone) / "flf2v"}
    card.run(cards(1))
    for name, folder in expected.items():
        assert_follows(card / name, folder)
    assert relative_error(latents_in(card / "sample"), latents_in(runs.alone / "sample")) < 0.05


@long
@needs_the_card
def test_one_block_of_vace_passes_the_doctor_and_the_trial_of_the_fast_kernels(tmp_path):
    printed = on_card("mindone-opensora", "doctor", "-c", "wan/tiny-vace", trial=True, XDG_CACHE_HOME=str(tmp_path))
    assert "they passed their trial" in printed and "ok    block" in printed
