"""References, loops and the files of `sample`, on small models with random weights."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from mindone_opensora import Pipeline, UserError, read_clip
from mindone_opensora.families.opensora import stdit2
from mindone_opensora.families.opensora.autoencoder import TemporalAutoencoder
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator, LoadingGenerator
from mindone_opensora.sampling.sampler import Guided
from tests.small_models import ENCODERS, SMALL, write_model
from tests.virtual_card.cards import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small-model")]


def encoded(pipe, path):
    return pipe._generator.model.vae.encode(read_clip(path, (16, 24)))


def test_the_pipeline_gives_frames(pipe):
    video = pipe("a cat", **SMALL)
    assert video.shape == (9, 16, 24, 3) and video.dtype == np.uint8
    assert np.array_equal(video, pipe("a cat", **SMALL))
    assert not np.array_equal(video, pipe("a cat", seed=1, **SMALL))
    assert pipe(["a cat"], num_videos_per_prompt=2, **SMALL | {"num_frames": 1}).shape == (2, 1, 16, 24, 3)


def test_guidance_of_1_needs_no_null_caption(pipe, denoised):
    for scale in (1, 1 + 1e-6):
        pipe("a cat", guidance_scale=scale, **SMALL)
    np.testing.assert_allclose(denoised[0], denoised[1], atol=1e-4)


def test_references_are_kept_where_the_strategy_puts_them(pipe, media, denoised):
    still, clip = (encoded(pipe, media / name) for name in ("still.png", "clip.mkv"))
    pipe("a cat", reference_path=media / "still.png", **SMALL)
    settings = {"reference_path": f"{media / 'clip.mkv'};{media / 'still.png'}", "mask_strategy": "0,0,-1;0,1,0,-1"}
    pipe("a cat" + json.dumps(settings), reference_path="absent.png", **SMALL)
    animated, connected = (latents[0] for latents in denoised)
    assert np.array_equal(animated[:, :1], still)
    assert np.array_equal(connected[:, 0], clip[:, -1]) and np.array_equal(connected[:, -1:], still)
    assert np.abs(connected[:, 1] - clip[:, 1]).mean() > 0.1


def test_a_higher_edit_ratio_changes_a_clip_more(pipe, media, denoised):
    for ratio in (0, 0.3, 0.9):
        edit = {"reference_path": media / "clip.mkv", "mask_strategy": f"0,0,0,0,3,{ratio}"}
        pipe("a cat", use_timestep_transform=False, **edit, **SMALL)
    none, some, much = (np.abs(latents[0] - encoded(pipe, media / "clip.mkv")).mean() for latents in denoised)
    assert none == 0 < some < much


@pytest.mark.parametrize(("frames", "shared", "overlap"), [(9, 1, 1), (9, 2, 5), (20, 5, 17)])
def test_each_loop_starts_from_the_end_of_the_one_before(pipe, denoised, frames, shared, overlap):
    options = SMALL | {"num_frames": frames, "loop": 2, "condition_frame_length": shared}
    video = pipe("|0|a cat|1|a dog", **options)
    assert len(video) == 2 * frames - overlap
    expected = pipe._generator.model.vae.encode(video[frames - overlap : frames])
    np.testing.assert_allclose(denoised[1][0, :, :shared], expected, atol=1e-4)


def test_each_loop_has_its_own_text(pipe, monkeypatch):
    texts, embed = [], pipe._generator.model.text.embed
    pipe._generator._embeddings.clear()
    monkeypatch.setattr(pipe._generator.model.text, "embed", lambda captions: texts.extend(captions) or embed(captions))
    used, init = [], Guided.__init__
    monkeypatch.setattr(Guided, "__init__", lambda *given: used.append(given[2]["y"].sum()) or init(*given))
    pipe("|0|a cat|2|a dog", loop=3, condition_frame_length=1, flow=3, **SMALL)
    assert texts == ["a cat motion score: 3.0.", "a dog motion score: 3.0."]
    assert used[0] == used[1] != used[2]


def test_a_video_does_not_depend_on_its_batch_even_with_edits(pipe, media, denoised):
    edits = [json.dumps({"mask_strategy": f"0,0,0,0,3,{ratio}"}) for ratio in (0.3, 0.9)]
    prompts = ["a cat" + edits[0], "a very small dog" + edits[1]]
    options = SMALL | {"reference_path": media / "clip.mkv", "num_inference_steps": 12}
    for size in (2, 1):
        pipe(prompts, batch_size=size, **options)
    together, *alone = denoised
    np.testing.assert_allclose(together, [latents[0] for latents in alone], atol=1e-4)


def test_tiles_decode_a_large_picture_piece_by_piece(pipe, monkeypatch):
    codec, sides = pipe._generator.model.vae.codec, []

    def enlarge(latents):  # a decoder that looks at no neighbour, so tiles must give exactly its whole result
        sides.append(max(latents.shape[3:]))
        return np.tanh(latents[:, :3]).repeat(8, 3).repeat(8, 4)

    monkeypatch.setattr(codec, "decode_frames", enlarge)
    options = SMALL | {"num_frames": 1, "height": 72, "width": 104}
    whole, tiled = (pipe("a cat", vae_tile_size=size, **options).astype(int) for size in (None, 32))
    assert sides[0] == 13 and max(sides[1:]) == 4
    assert whole.shape == tiled.shape and np.abs(whole - tiled).max() <= 1


def test_a_failing_decoder_loses_nothing_and_decoding_runs_alone(command, script, pipe, tmp_path, monkeypatch):
    looped = ("--captions", "a cat", "--loop", 2, "--condition_frame_length", 2, "--fps", 10)
    decode, calls = Generation.decode, []

    def fail_on_the_last_clip(*given):
        calls.append(1)
        return decode(*given) if len(calls) == 1 else np.empty(2**60, np.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(Generation, "decode", fail_on_the_last_clip)
        said = command(*looped, status=2).err
    assert "The latents are safe" in said and "Out of memory" in said
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".json", ".safetensors"]

    monkeypatch.setattr(TemporalAutoencoder, "codec", pipe._generator.model.vae.codec)
    script("decode", "--save_format png --latent_folder", tmp_path / "out", "--output_path", tmp_path / "decoded")
    frames = np.concatenate([read_clip(path) for path in sorted(tmp_path.glob("decoded/*.png"))])
    assert np.array_equal(frames, pipe("a cat", loop=2, condition_frame_length=2, fps=10, **SMALL))


def test_t5_is_gone_before_the_denoiser_loads(model, script, tmp_path, monkeypatch):
    def stop(generator, *_):
        largest = max(generator.model.text.loaded_parameters(), key=lambda parameter: parameter.size)
        raise UserError(f"freed: {np.mean(largest.asnumpy() == 0) > 0.9}")  # pages that the system took back read 0

    monkeypatch.setattr(LoadingGenerator, "sampler", stop)
    assert "freed: True" in script("sample", "--captions a --ckpt_path", model, "--output_path", tmp_path, status=2).err


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


def test_the_gallery_shows_prompts_as_text_and_replaces_no_other_page(command, tmp_path):
    prompt, folder = '</figure><script>alert("x")</script> & more', tmp_path / "out"
    command("--captions", prompt)
    command("--captions", "a still", "--num_frames", 1)
    page = Page(folder / "index.html")
    assert "script" not in page.tags and prompt in page.text and "a still" in page.text
    assert sorted((folder / source).suffix for source in page.sources if (folder / source).is_file()) == [
        ".mp4",
        ".png",
    ]
    (folder / "index.html").write_text("mine")
    (folder / "notes.json").write_text("[")
    command("--captions", "a third")
    assert (folder / "index.html").read_text() == "mine" and len(Page(folder / "index-2.html").sources) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference_path": "absent.png"}, "absent.png"),
        ({"reference_path": ["a.png", "b.png"]}, "2 entries for 1 prompt"),
        ({"mask_strategy": "0"}, "uses reference 0, but there are 0"),
        ({"mask_strategy": "first"}, "five integers"),
        ({"loop": 2}, "condition_frame_length is 5"),
        ({"loop": 2, "condition_frame_length": 1, "align": 5}, "no multiple of align"),
        ({"sampler": "ddim"}, "Set sampler to rflow"),
        ({"flow_shift": 3}, "does not apply to Open-Sora 1.2"),
        ({"callback": 3}, "Give a function"),
        ({"lora_strength": 0.5}, "there is no LoRA"),
        ({"image": np.zeros((3, 16, 24), np.uint8)}, "Give a PIL image"),
        ({"guidance_channels": 5}, "at most 4"),
        ({"teacache_threshold": 0.1}, "fast"),
        ({"computed_steps": [0, 2]}, "fast"),
        ({"width": None}, "only one of height and width"),
        ({"dtype": "fp32"}, "Pass it to from_pretrained"),
        ({"output_path": "here"}, "does not take output_path"),
        ({"guidance": 3}, "guidance_scale"),
    ],
)
def test_a_mistake_is_found_before_anything_is_computed(pipe, options, message, monkeypatch):
    monkeypatch.setattr(Generator, "embed", lambda *_: pytest.fail("the text was embedded"))
    with pytest.raises(UserError, match=message):
        pipe("a cat", **SMALL | options)


def test_open_sora_1_1_samples_with_its_own_defaults(tmp_path, media, denoised):
    pipe = Pipeline.from_pretrained(write_model(stdit2.PRESETS, tmp_path), keep_text_encoder=True, **ENCODERS)
    options = {"height": 16, "width": 24, "num_inference_steps": 3, "progress_bar": False}
    assert pipe('a cat{"unknown": 1}', loop=2, reference_path=media / "still.png", **options).shape == (28, 16, 24, 3)
    for change in ({}, {"sampler": "ddim"}, {"guidance_channels": 4}, {"guidance_channels": 3}):
        pipe("a cat", **options | change)
    usual, ddim, all_guided, three_guided = denoised[2:]
    assert usual.shape == (1, 4, 16, 2, 3) and np.array_equal(usual, three_guided)
    assert not np.allclose(usual, ddim) and not np.allclose(usual, all_guided)
    for change in ({"sampler": "ddim", "num_inference_steps": 100}, {"fast": True, "num_inference_steps": 100}):
        pipe("a cat", guidance_scale=2, **options | change)
    assert relative_error(denoised[-1], denoised[-2]) < 0.1
    with pytest.raises(UserError, match="Set sampler to ddpm or ddim"):
        pipe("a cat", sampler="rflow")
