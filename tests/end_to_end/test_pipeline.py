"""What a program expects of Pipeline, `fast`, and a `sample` that is interrupted."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore.common import api
from PIL import Image

from mindone_opensora import Pipeline, UserError, read_clip, save_video
from mindone_opensora.modeling import loading
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.weights.model import open_model
from tests.small_models import SMALL, write_lora
from tests.virtual_card.cards import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small-model")]
FAST = SMALL | {"fast": True, "num_inference_steps": 30}


def test_a_fast_video_does_not_depend_on_its_batch_even_with_edits(pipe, media, denoised):
    edits = [json.dumps({"mask_strategy": strategy}) for strategy in ("0,0,0,0,3,0.3", "0,0,0,0,1,0")]
    for size in (2, 1):
        pipe(["a cat" + edits[0], "a small dog" + edits[1]], batch_size=size, reference_path=media / "clip.mkv", **FAST)
    together, *alone = denoised
    np.testing.assert_allclose(together, [latents[0] for latents in alone], atol=1e-4)
    reference = pipe._generator.model.vae.encode(read_clip(media / "clip.mkv", (16, 24)))
    assert np.array_equal(together[1, :, 0], reference[:, 0])


@pytest.mark.parametrize("dynamic", [True, False])
def test_nothing_is_compiled_from_the_second_fast_video_on(pipe, model, monkeypatch, dynamic):
    pipe = pipe if dynamic else Pipeline.from_pretrained(model, dynamic_shapes=False, keep_text_encoder=True)
    pipe("a cat", **FAST)
    compiled, compile_graph = [], api._CellGraphExecutor.compile

    def counting(*arguments, **options):
        compiled.append(compile_graph(*arguments, **options))
        return compiled[-1]

    monkeypatch.setattr(api._CellGraphExecutor, "compile", counting)
    pipe("a very different dog", seed=3, **FAST | {"num_inference_steps": 40, "guidance_scale": 3})
    assert not any(is_new for _, is_new in compiled)
    pipe("a cat", **FAST | {"height": 24})
    assert dynamic or any(is_new for _, is_new in compiled), "the count sees nothing"


def test_the_json_says_what_fast_used(command, script, tmp_path):
    assert "15 steps in place of 30" in command("--fast", "--sampling_steps", 30, "--captions", "a").err
    stored = json.loads((tmp_path / "out/000-a.json").read_text())
    assert [stored[key] for key in ("solver", "steps", "fast_steps", "computed_steps")] == [
        "stabilised-adams",
        30,
        15,
        15,
    ]
    assert "needs no calibration" in script("calibrate", "--fast --captions a", status=2).err


def test_a_reference_in_memory_is_the_same_as_its_file(pipe, media):
    picture = Image.open(media / "still.png")
    expected = pipe("a cat", reference_path=media / "still.png", **SMALL)
    for given in (picture, picture.convert("RGBA"), np.asarray(picture), np.asarray(picture) / 255):
        assert np.array_equal(pipe("a cat", image=given, **SMALL), expected)
    edit = SMALL | {"mask_strategy": "0,0,0,0,3,0.5"}
    from_file, from_array = (
        pipe("a cat", reference_path=given, **edit) for given in (media / "clip.mkv", read_clip(media / "clip.mkv"))
    )
    assert np.array_equal(from_file, from_array) and not np.array_equal(from_file, expected)


def test_guidance_steers_away_from_the_negative_prompt(pipe, denoised):
    for options in ({"guidance_scale": 1}, {"negative_prompt": "a cat"}, {"negative_prompt": "a dog"}, {}):
        pipe("a cat", **options, **SMALL)
    unguided, cancelled, away_from_dogs, usual = denoised
    np.testing.assert_allclose(cancelled, unguided, atol=1e-3)
    assert min(relative_error(away_from_dogs, other) for other in (unguided, usual)) > 0.01


def test_the_callback_sees_each_step_and_cannot_spoil_it(pipe, denoised):
    seen = []

    def callback(step, steps, latents):
        seen.append((step, steps, latents.copy()))
        latents[:] = np.nan

    assert np.array_equal(pipe("a cat", callback=callback, **SMALL), pipe("a cat", **SMALL))
    assert [each[:2] for each in seen] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert np.array_equal(seen[-1][2], denoised[0])


def test_a_repeated_prompt_needs_no_text_encoder(pipe, monkeypatch):
    first = pipe("a hen", negative_prompt="blur", **SMALL)
    monkeypatch.setattr(pipe._generator.model.text, "embed", lambda _: pytest.fail("the text was embedded"))
    assert np.array_equal(pipe("a hen", negative_prompt="blur", **SMALL), first)


def test_loras_add_up_and_change_between_calls_without_reading_the_rest(pipe, model, tmp_path, monkeypatch):
    first, second = (write_lora(model, tmp_path / layer, layer) for layer in ("qkv", "fc1"))
    plain, replaced, load_into = pipe("a cat", **SMALL), [], loading.load_into
    monkeypatch.setattr(loading, "load_into", lambda *given: replaced.append(given[2]) or load_into(*given))
    both = pipe("a cat", lora_path=[first, second], lora_strength=[0.5, -1], **SMALL)

    base, *alone = open_model(model), open_model(model, first, 0.5), open_model(model, second, -1)
    for name, parameter in pipe._generator._sampler.network.parameters_and_names():
        expected = sum(each.read(name) for each in alone) - base.read(name)
        np.testing.assert_allclose(parameter.asnumpy(), expected, atol=1e-6)
    one = pipe("a cat", lora_path=second, lora_strength=-1, **SMALL)
    assert np.array_equal(pipe("a cat", **SMALL), plain)
    assert not np.array_equal(both, one) and not np.array_equal(one, plain)
    assert len(replaced) == 3 and all("qkv" in name or "fc1" in name for names in replaced for name in names)
    with pytest.raises(UserError, match="3 values for 2 LoRA"):
        pipe("a cat", lora_path=[first, second], lora_strength=[1, 1, 1], **SMALL)


def test_a_second_lora_flag_adds(script, model, tmp_path):
    first, second = (write_lora(model, tmp_path / f"lora{seed}", "qkv", seed) for seed in range(2))
    flags = ["--lora_path", first, "--lora_strength", 0.5, "--lora_path", second, "--lora_strength", 2]
    printed = script("sample", "--captions a --print_config", *flags).out
    assert str(first) in printed and str(second) in printed
    script("convert", "", model, tmp_path / "merged", *flags)
    name = "spatial_blocks.0.attn.qkv.weight"
    base, *alone = (
        each.read(name) for each in (open_model(model), open_model(model, first, 0.5), open_model(model, second, 2))
    )
    np.testing.assert_allclose(open_model(tmp_path / "merged").read(name), sum(alone) - base, atol=1e-6)


@pytest.mark.parametrize("name", ["new folder/a.mp4", "a.GIF"])
def test_save_video_writes_what_a_pipeline_gives(tmp_path, name):
    frames = np.linspace(0, 255, 5).astype(np.uint8)[:, None, None, None] * np.ones((5, 16, 24, 3), np.uint8)
    for given in (frames, list(map(Image.fromarray, frames)), frames / 255):
        assert np.abs(read_clip(save_video(given, tmp_path / name, fps=8)).astype(int) - frames).max() <= 4


@pytest.mark.parametrize(
    ("frames", "name", "message"),
    [
        (np.zeros((2, 5, 16, 16, 3), np.uint8), "a.mp4", "one video at a time"),
        (np.full((5, 16, 16, 3), 200.0), "a.mp4", "values from 200 to 200"),
        (np.zeros((5, 16, 16, 3), np.uint8), "a.txt", "a.txt"),
    ],
)
def test_save_video_refuses(tmp_path, frames, name, message):
    with pytest.raises(UserError, match=message):
        save_video(frames, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("stage", "denoised_again"), [("denoise", 2), ("decode", 1)])
def test_an_interrupted_sample_keeps_its_videos_and_then_makes_the_rest(
    command, pipe, denoised, tmp_path, monkeypatch, stage, denoised_again
):
    prompts, calls, work = ["a", "b", "c"], [], getattr(Generation, stage)

    def second_is_interrupted(*given):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return work(*given)

    monkeypatch.setattr(Generation, stage, second_is_interrupted)
    request = ("--num_frames", 1, "--captions", *prompts)
    assert "1 sample(s) are finished" in command(*request, status=130).err
    denoised.clear()
    assert "1 of 3 samples" in command(*request).err and len(denoised) == denoised_again
    made = sorted(path for path in (tmp_path / "out").iterdir() if path.suffix not in (".json", ".html"))
    assert [path.name for path in made] == ["000-a.png", "001-b.png", "002-c.png"]
    assert np.array_equal([read_clip(path) for path in made], pipe(prompts, **SMALL | {"num_frames": 1}))
    command(*request)
    assert len(list((tmp_path / "out").glob("*.png"))) == 6


def test_ctrl_c_leaves_a_notebook_and_its_pipeline_usable(model):
    program = Path(__file__).with_name("notebook.py")
    done = subprocess.run([sys.executable, program, model], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "survived 3" in done.stdout, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 2160, "width": 3840, "num_frames": 2000}, "needs at least .* of the host's memory"),
        ({"height": 720, "width": 1280, "num_frames": 51, "num_samples": 100_000}, "Decoding 100000 video"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_before_any_work(pipe, options, message, monkeypatch):
    monkeypatch.setattr("mindone_opensora.sampling.settings.host_memory", lambda: 24 << 30)
    monkeypatch.setattr(Generation, "embed", lambda *_: pytest.fail("the text was embedded"))
    with pytest.raises(UserError, match=message):
        pipe("a cat", **SMALL | options)
