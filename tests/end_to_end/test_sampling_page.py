"""Runs every example of docs/sampling.md and docs/opensora.md, in their order, with a small model as outputs/tiny."""

import re

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import read_clip, save_video
from mindone_opensora.families.opensora import stdit3
from tests.distributed import jobs
from tests.pages import REPOSITORY, commands, examples
from tests.small_models import ENCODERS, write_lora, write_model
from tests.virtual_card.cards import latents_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small-model")]
SAMPLING, OPENSORA = "docs/sampling.md", "docs/opensora.md"
# In place of the released weights and their size.
SMALL = "--ckpt_path outputs/tiny --vae_checkpoint random:tiny --t5_model_name_or_path random:tiny --image_size 16 16"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remembered = ENCODERS | {"image_size": [16, 24], "num_frames": 5}
    model = write_model(stdit3.PRESETS, tmp_path / "outputs/tiny", sampling_defaults=remembered)
    for name, layer in (("style", "qkv"), ("subject", "fc1")):
        write_lora(model, tmp_path / "outputs" / name, layer)
    Image.new("RGB", (48, 32), "red").save("a.png")
    return tmp_path


def test_the_examples_run(folder, script):
    program = {}
    for language, block in examples(SAMPLING) + examples(OPENSORA):
        assert language in ("bash", "python")
        if language == "python":
            exec(block, program)
        for first, *words in commands(block) if language == "bash" else ():
            if first == "mindone-opensora":
                small = [*SMALL.split(), "--device_target", "CPU", "--dtype", "fp32"]
                script(words[0], "", *words[1:], *(small if "opensora-v1-2/sample" in words else ()))
            else:
                with jobs.started([([str(REPOSITORY / first), *words], {})], folder) as (ranks,):
                    assert ranks.wait(jobs.HANG_SECONDS) == 0, jobs.output_of(folder)
    assert np.array_equal(read_clip("outputs/corner.mp4").shape, program["frames"].shape)
    assert program["prediction"].shape == (1, 8, 2, 4, 6)
    assert [read_clip(path).shape for path in folder.glob("outputs/decoded/*.mp4")] == [(5, 16, 24, 3)]

    alone = "--ckpt_path outputs/tiny --fast --save_latent --output_path alone --captions"
    script("sample", alone, "a red corner")
    expected = latents_in(folder / "alone")
    np.testing.assert_allclose(
        latents_in(folder / "outputs/split"), expected, atol=jobs.TOLERANCE * np.abs(expected).max()
    )


def test_the_table_of_references_holds(pipe, tmp_path):
    rng = np.random.default_rng(0)
    rows = re.findall(r"\| `(a\.\S+)` \| `(\S+)`", (REPOSITORY / OPENSORA).read_text())
    for name, frames in (("a.png", 1), ("a.mp4", 51), ("b.mp4", 51)):
        save_video(rng.integers(0, 255, (frames, 16, 16, 3), np.uint8), tmp_path / name)
    options = {"num_frames": 51, "height": 16, "width": 16, "num_inference_steps": 4, "progress_bar": False}
    videos = [
        pipe("a", reference_path=[[tmp_path / name for name in names.split(";")]], mask_strategy=strategy, **options)
        for names, strategy in rows
    ]
    assert len({video.tobytes() for video in videos}) == 5


@pytest.mark.long
def test_the_example_of_directing_a_video_runs(tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").symlink_to(REPOSITORY / "tests")
    for _, block in examples("docs/control.md"):
        for _, command, *words in commands(block):
            script(command, "", *words)
    assert [len(read_clip(path)) for path in tmp_path.glob("outputs/directed/*.mp4")] == [13]
