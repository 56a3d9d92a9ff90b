"""Repeated prompts, a kill while a sample's files are written, and the text encoder between calls."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora import Pipeline, read_clip
from mindone_opensora.config.diffusion import PreviewConfig
from mindone_opensora.modeling import loading
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.training.previews import Asked, Previews

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small-model")]
SMALL = {"num_frames": 1, "height": 16, "width": 24, "sampling_steps": 4, "progress_bar": False}
INPUTS = Path(__file__).parents[1] / "inputs"


def test_a_prompt_that_is_given_twice_makes_two_videos(pipe, command, tmp_path):
    first, second = pipe(["a cat", "a cat"], **SMALL)
    assert np.array_equal(first, pipe("a cat", **SMALL)) and not np.array_equal(first, second)
    command("--num_frames", 1, "--captions", "a cat", "a cat")
    assert np.array_equal([read_clip(path) for path in sorted(tmp_path.glob("out/*.png"))], [first, second])


def test_a_preview_that_is_given_twice_makes_two_videos(pipe, denoised):
    pipe(["a cat", "a cat"], seed=3, **SMALL)
    generator = pipe._generator
    config = PreviewConfig(preview_size=(1, 16, 24), preview_steps=4)
    previews = Previews(generator.model, [Asked("a cat", {})] * 2, config, {}, {"seed": 3})
    previews.generator._sampler = generator._sampler  # whose graph is compiled
    previews.embed()
    first, second = (each.latents for each in previews.made(generator._sampler.network))
    assert np.array_equal([first, second], [each[0] for each in denoised[:2]]) and not np.allclose(first, second)


def test_the_same_image_twice_makes_two_videos(pipe):
    image = np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8)
    first, second = pipe(["a cat", "a cat"], image=[image, image.copy()], **SMALL | {"num_frames": 9})
    assert not np.array_equal(first, second)


def test_a_phones_photo_starts_a_video(pipe):
    photo, options = INPUTS / "phone/IMG_0001.HEIC", SMALL | {"num_frames": 9}
    whole = read_clip(photo)[0]
    assert whole.shape == (192, 256, 3)
    assert np.array_equal(pipe("a", image=photo, **options), pipe("a", image=whole, **options))


def test_a_setting_of_the_prompts_that_is_overruled_is_named(command):
    said = command("--num_frames", 1, "--prompt_path", INPUTS / "validation.json").err
    assert "sets sampling_steps, num_frames, image_size, but" in said


def test_ctrl_c_before_the_first_video_is_no_error(command, monkeypatch):
    monkeypatch.setattr(Generation, "denoise", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
    assert "Interrupted." in command("--num_frames", 1, "--captions", "a", status=130).err


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options", [[], ["--save_format", "png", "--save_latent"], ["--use_vae_decode", False]], ids=lambda o: str(o[:1])
)
def test_after_a_kill_at_any_write_the_same_command_leaves_what_an_undisturbed_one_does(
    command, tmp_path, monkeypatch, options
):
    """A kill runs no handler, so it leaves the folder as it was just before or after one of these calls."""
    out, moments, request = tmp_path / "out", [], ["--num_frames", 2, "--sampling_steps", 1, *options]
    request += ["--captions", "a", "a"]

    def watched(call):
        def both_sides(*given, **more):
            moments.append(files_in(out))
            call(*given, **more)
            moments.append(files_in(out))

        return both_sides

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(Path, "touch", watched(Path.touch))
        command(*request)
    expected = files_in(out)
    samples = {name: data for name, data in expected.items() if name != "index.html"}
    unfinished = [left for left in moments if not samples.items() <= left.items()]
    unfinished += [left for left in moments if any(name.endswith("a.safetensors") for name in left)][-1:]
    assert len(unfinished) >= 8
    for left in {frozenset(left.items()) for left in unfinished}:
        shutil.rmtree(out)
        for name, data in left:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(data)
        command(*request)
        assert sorted(files_in(out)) == sorted(expected), sorted(dict(left))
        assert files_in(out) == expected


def test_a_new_prompt_loads_the_text_encoder_again_and_compiles_nothing(pipe, monkeypatch):
    freeing, encoder = Pipeline(pipe._generator, pipe._layers, False), pipe._generator.model.text
    expected = [encoder.embed([prompt])[0].copy() for prompt in ("one new prompt", "another")]
    graph, compiled, loads, load_into = encoder.codec, len(encoder.codec.cell.compile_cache), [], loading.load_into
    monkeypatch.setattr(loading, "load_into", lambda *given: loads.append(given[0]) or load_into(*given))
    for prompt, rows in zip(("one new prompt", "another"), expected, strict=True):
        freeing(prompt, **SMALL)
        largest = max(graph.cell.get_parameters(), key=lambda parameter: parameter.size)
        assert np.mean(largest.asnumpy() == 0) > 0.9  # as pages read that the system has taken back
        np.testing.assert_array_equal(pipe._generator._embeddings[prompt], rows)
    assert encoder.codec is graph and len(graph.cell.compile_cache) == compiled and graph.cell in loads
