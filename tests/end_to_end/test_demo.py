"""The demo, and what its model can do besides."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import Pipeline, read_clip
from mindone_opensora.base.files import file_digest
from mindone_opensora.demo.clips import ALL_PROMPTS, FPS, PROMPTS, captioned_clips, judge, write_dataset
from mindone_opensora.demo.demo import GUIDANCE, SAMPLES_PER_PROMPT
from mindone_opensora.diffusion.multistep import fast_steps
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from tests.virtual_card.cards import needs_the_card, on_card

pytestmark = pytest.mark.slow
SAMPLING = {"guidance_scale": GUIDANCE, "fps": FPS, "batch_size": 16, "vae_micro_batch_size": 9}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, "-m", "mindone_opensora", "demo", "--output_path", "out"], cwd=folder, check=True)
    assert list(folder.iterdir()) == [folder / "out"]
    return folder / "out"


@pytest.fixture(scope="module")
def pipe(demo):
    return Pipeline.from_pretrained(demo / "model", keep_text_encoder=True, **SAMPLING)


def accuracy(videos, wanted):
    return np.mean([judge(video) == each for video, each in zip(videos, wanted, strict=True)])


def test_the_demo_learns_to_follow_its_prompts(demo):
    report = json.loads((demo / "report.json").read_text())
    videos = [read_clip(demo / sample["file"]) for sample in report["samples"]]
    wanted = [PROMPTS[sample["prompt"]] for sample in report["samples"]]
    assert len(videos) >= 48 and set(wanted) == set(PROMPTS.values())
    assert report["prompt_accuracy"] == accuracy(videos, wanted) >= 0.8
    assert all(read_clip(demo / name).std() > 0 for name in ("contact_sheet.png", "loss.png"))


def test_evaluate_ranks_the_final_the_early_and_the_untrained_weights(demo, script, tmp_path):
    script("evaluate", "--max_checkpoints 2 --fast --output_path", tmp_path, demo / "model")
    results = json.loads((tmp_path / "evaluation.json").read_text())["results"]
    assert [result["step"] for result in results] == [1500, 500, 0]
    during = {entry["step"]: entry["val_loss"] for entry in read_metrics(demo / "model" / VALIDATION_FILE)}
    assert [result["loss"] for result in results] == pytest.approx([during[step] for step in (1500, 500, 0)], rel=1e-4)
    assert results[0]["is_marked_best"] and (demo / "model/best").resolve().name == "step-00001500"


def test_the_average_of_a_short_run_is_as_good_as_its_plain_weights(demo, script, tmp_path):
    settings = "--train_steps 200 --use_ema True --ema_decay 0.9999 --scheduler constant"
    script("train", settings, "-c", demo / "model/config.yaml", "--output_path", tmp_path)
    averaged = read_metrics(tmp_path / VALIDATION_FILE)[-1]["val_loss"]
    script("evaluate", "--use_ema False --max_checkpoints 1 --captions ball --sampling_steps 2", tmp_path)
    results = json.loads((tmp_path / "evaluation/evaluation.json").read_text())["results"]
    losses = {result["step"]: result["loss"] for result in results}
    print(f"Held-out loss: averaged {averaged:.3f}, plain {losses[200]:.3f}, untrained {losses[0]:.3f}")
    assert averaged != losses[200] and averaged <= 1.1 * losses[200] < losses[0] / 2


@pytest.mark.parametrize("guidance", [GUIDANCE, 7])
def test_fast_is_within_3_db_of_the_default_and_nearer_to_the_converged_videos_than_euler_at_its_cost(pipe, guidance):
    settings = ({"fast": True, "sampling_steps": 300}, {}, {"fast": True}, {"sampling_steps": fast_steps(30)})
    converged, *others = (pipe(list(PROMPTS), seed=5, guidance_scale=guidance, **each) / 255 for each in settings)
    default, fast, euler = (
        np.quantile(-10 * np.log10(np.square(videos - converged).mean((1, 2, 3, 4))), [0.5, 0.1]) for videos in others
    )
    print(f"The median and the worst tenth, in dB: the default {default}, fast {fast}, Euler {euler}")
    assert fast[0] >= default[0] - 3 and (fast >= euler).all()


@pytest.mark.long
@needs_the_card
def test_the_virtual_card_gets_as_many_prompts_right_in_bf16(demo, tmp_path):
    request = ["--captions", *PROMPTS, "--num_samples", SAMPLES_PER_PROMPT, "--seed", 0, "--dtype", "bf16"]
    request += [word for name, value in SAMPLING.items() for word in (f"--{name}", value)]
    on_card("mindone-opensora", "sample", "--ckpt_path", demo / "model", *request, "--output_path", tmp_path)
    samples = json.loads((demo / "report.json").read_text())["samples"]
    made = [tmp_path / Path(sample["file"]).name for sample in samples]
    on_cpu = sum(sample["correct"] for sample in samples)
    right = sum(judge(read_clip(path)) == PROMPTS[s["prompt"]] for path, s in zip(made, samples, strict=True))
    print(f"Of {len(samples)} samples, {right} are right on the virtual card and {on_cpu} on the CPU")
    assert abs(right - on_cpu) <= 2


def test_image_to_video_keeps_the_frame_and_moves_as_prompted(pipe, tmp_path):
    rng = np.random.default_rng(7)
    stills = np.stack([clip[0] for clip, _ in captioned_clips(PROMPTS, 1, rng)])
    paths = [tmp_path / f"{number}.png" for number in range(len(stills))]
    for still, path in zip(stills, paths, strict=True):
        Image.fromarray(still).save(path)
    # The image gives the colour already, and more guidance would overshoot it.
    videos, free = (pipe(list(PROMPTS), reference_path=given, guidance_scale=1.15) for given in (paths, []))
    kept, by_chance = (10 * np.log10(255**2 / np.square(v[:, 0] - stills.astype(float)).mean()) for v in (videos, free))
    print(
        f"First frame {kept:.1f} dB, {by_chance:.1f} without the image; accuracy {accuracy(videos, PROMPTS.values())}"
    )
    assert kept > 25 and kept > by_chance + 5
    assert accuracy(videos, PROMPTS.values()) >= 0.8


def test_a_lora_learns_a_new_colour_and_leaves_the_model_as_it_is(demo, pipe, script, tmp_path):
    new = {prompt: wanted for prompt, wanted in ALL_PROMPTS.items() if prompt not in PROMPTS}
    table = write_dataset(tmp_path / "clips", captioned_clips(new, 8, np.random.default_rng(0)))
    digests = {path: file_digest(path) for path in demo.glob("model/checkpoints/*/*")}
    settings = [
        *("-c", demo / "model/config.yaml", "--csv_path", table, "--cache_folder", tmp_path / "cache"),
        *("--pretrained_model_path", demo / "model", "--output_path", tmp_path / "lora", "--val_csv_path", "None"),
    ]
    script("cache", "", *settings)
    adapter = "--lora_rank 16 --lora_alpha 32 --lora_targets qkv proj q_linear kv_linear fc1 fc2"
    script("train", f"--preset None {adapter} --train_steps 600 --logit_loc -1", *settings)
    assert digests and digests == {path: file_digest(path) for path in digests}

    adapted = Pipeline.from_pretrained(demo / "model", lora_path=tmp_path / "lora", **SAMPLING)
    wanted = [each for each in new.values() for _ in range(4)]
    before, after = (accuracy(each(list(new), num_samples=4, guidance_scale=2.5), wanted) for each in (pipe, adapted))
    print(f"White balls that move as prompted: {before} before, {after} after")
    assert before <= 0.1 and after >= 0.8

    held_out = write_dataset(tmp_path / "held-out", captioned_clips(new, 4, np.random.default_rng(1)))
    script("evaluate", "--max_checkpoints 1 --guidance_scale 2.5 --fast --val_csv_path", held_out, tmp_path / "lora")
    found = json.loads((tmp_path / "lora/evaluation/evaluation.json").read_text())
    assert [result["step"] for result in found["results"]] == [600, 0] and found["results"][0]["change"] < -0.2
    trained, start = (
        accuracy(
            [read_clip(tmp_path / "lora/evaluation" / each["file"]) for each in result["samples"]],
            map(new.get, found["prompts"]),
        )
        for result in found["results"]
    )
    assert start == 0 and trained >= 0.75
