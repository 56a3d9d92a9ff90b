"""What the conditions of directed videos give a denoiser. A VAE that only takes means stands in for a real one."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError, read_clip
from mindone_opensora.api import _layer, _with_files
from mindone_opensora.conditioning.made_controls import made_control
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.diffusion.process import RectifiedFlow
from mindone_opensora.families.wan.autoencoder import WanAutoencoder
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import write_lossless
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.request import SampleBatch
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator
from mindone_opensora.sampling.sampler import _with_given_frames_noised, latent_shape, starting_point
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.previews import asked_for
from mindone_opensora.weights.places import for_display
from tests.directed_clips import ROWS, moving_mask, write_directed
from tests.made_clips import numbered_frames
from tests.unit.test_control_tables import config_of, opened
from tests.unit.test_loss_masks import batch_of

SHAPE = (9, 48, 64)
SIZE = {"num_frames": 9, "image_size": (48, 64)}
NO_CLIP = {"transformer": {"num_layers": 1, "in_channels": 12, "out_channels": 4}, "image_encoder_path": None}
I2V_2_2 = NO_CLIP | {"preset": "2.2-i2v-a14b", "expert": "high"}


@pytest.fixture(autouse=True)
def mean_vae(monkeypatch):
    """Each latent is the mean red of every fourth frame's pixels, from -1 to 1."""

    def moments(self, pixels, exchange=None):
        red = (normalise(pixels) if pixels.dtype == np.uint8 else pixels)[:, :1, ::4]
        means = red.reshape(*red.shape[:3], -1, 8, red.shape[4] // 8, 8).mean((4, 6)).repeat(4, 1)
        return np.concatenate((means, 0 * means), 1)

    monkeypatch.setattr(WanAutoencoder, "moments", moments)
    monkeypatch.setattr("mindone_opensora.families.wan.vae.WanVAEConfig.normalise", lambda _, latents: latents)


def drawn_from(objective, batch, seed=0):
    objective._dynamic, texts = True, [np.ones((1, objective.model.architecture.text_dim))] * len(batch.clips)
    return objective.draw(dataclasses.replace(batch, text=texts), np.random.default_rng(seed), held_out=True)


@pytest.mark.parametrize("kind", ["inpaint", "outpaint", "extend"])
def test_a_made_mask_hides_all_that_is_to_be_generated_and_keeps_the_rest(kind):
    clip = numbered_frames(17)
    controls = [made_control(clip, kind, np.random.default_rng(seed)) for seed in range(12)]
    for video, mask in controls:
        assert np.array_equal(video, normalise(clip) * (mask == 0)) and 0.02 < (mask == 255).mean() < 0.98
    assert len({mask.tobytes() for _, mask in controls}) > 3
    assert kind != "extend" or all(not mask[0].any() and mask[9:16].all() for _, mask in controls)


def test_edges_and_grey_frames_control_the_whole_clip():
    clip = numbered_frames(5, first=50)
    edges, grey = (made_control(clip, kind, None) for kind in ("edges", "grey"))
    assert (edges.mask == 255).all() and np.ptp(grey.video, axis=0).max() == 0 and np.ptp(grey.video) > 0.5
    rows, columns = np.nonzero(edges.video[0, 0] == 1)
    assert len(rows) > 40 and (np.minimum(abs(rows - 23.5), abs(columns - 31.5)) < 1).all()


def test_each_kind_of_row_gives_its_control_and_references_come_first_in_the_target(tmp_path):
    objective, dataset, data = opened(csv_path=write_directed(tmp_path), made_controls=["grey"])
    batches = [batch_of(dataset, data, SHAPE, (clip,)) for clip in range(5)]
    drawn = [drawn_from(objective, batch) for batch in batches]
    assert [each["latents"].shape[2] for each in drawn] == [4, 5, 3, 4, 3] and objective.varies_shapes
    for each in drawn:
        count, control = each["latents"].shape[2] - 3, each["control"][0]
        assert each["noise"].shape == each["latents"].shape and each["x_mask"].tolist() == [[True] * (count + 3)]
        assert np.array_equal(control[:4, :count], each["latents"][0, :, :count]) and not control[4:, :count].any()
    (kept, generated, mask), posed = np.split(drawn[0]["control"][0, :, 1:], [4, 8]), batches[0].conditions["control"]
    assert not kept.any() and mask.all() and np.allclose(generated, objective.model.vae.encode(posed[0]))
    kept, generated, mask = np.split(drawn[1]["control"][0, :, 2:], [4, 8])
    assert kept.any() and not generated.any() and mask.mean() == pytest.approx(0.25, abs=0.02)
    wide, tall = drawn[1]["latents"][0, 0, :2]  # the last one first, on white
    assert (wide[0] == 1).all() and (tall[:, 0] == 1).all() and wide[3].max() < 0.5
    assert not drawn[3]["control"][0, :8, 1:].any() and drawn[3]["control"][0, 8:, 1:].all()


def test_a_clip_that_is_its_own_masked_control_is_hidden_under_the_mask(tmp_path):
    objective, dataset, data = opened(csv_path=write_directed(tmp_path, [ROWS[0], "0.mp4,a,./0.mp4,still.png,"]))
    assert not drawn_from(objective, batch_of(dataset, data, SHAPE))["control"][0, 4:8].any()


def test_a_cached_batch_of_mixed_rows_draws_what_an_uncached_one_does(tmp_path):
    settings = SIZE | {"batch_size": 2, "views_per_clip": 1, "cache_dtype": "fp32"}
    objective, dataset, data = opened(csv_path=write_directed(tmp_path, [ROWS[0], ROWS[3], ROWS[5]]), **settings)
    model, cache = objective.model, Cache(tmp_path / "cache")
    fill_cache(dataset, data, cache, text=None, video=Encoder("vae", {}, model.vae.moments, model.control.encode))
    cached, uncached = (batch_of(dataset, data, SHAPE, (0, 1), own) for own in (cache, None))
    controls = [[drawn_from(objective, batch, seed)["control"] for seed in range(30)] for batch in (cached, uncached)]
    assert np.array_equal(*controls)
    assert [len({each[row].tobytes() for each in controls[0]}) for row in (0, 1)] == [5, 1]


def test_a_share_of_the_clips_is_given_its_last_frame():
    objective = Denoising(config_of("wan/tiny-i2v", **I2V_2_2, last_frame_probability=0.25))
    blank = objective.blank_batch(BatchShape(400, 9, 16, 16), with_vae=True)
    image = drawn_from(objective, dataclasses.replace(blank, pixels=blank.pixels + 255))["image"][..., 0, 0]
    has_last = image[:, 3, -1] == 1
    assert has_last.mean() == pytest.approx(0.25, abs=0.07)
    assert (image[has_last, :5] == [[1, 0, 0], [1, 0, 0], [1, 0, 0], [1, 0, 1], [1, 0, 1]]).all()
    assert (image[~has_last] == [1, 0, 0]).all()


def test_runs_with_and_without_last_frames_never_take_a_cache_that_lacks_their_latents():
    def condition(share):
        return Denoising(config_of("wan/tiny-i2v", **I2V_2_2, last_frame_probability=share)).model.conditions[0]

    assert condition(0).cache_key() == {"image_conditions": "latents"}  # as released
    for reader, writer in np.ndindex(3, 3):
        needs, has = (condition(half / 2) for half in (reader, writer))
        stored = has.encode({"pixels": np.zeros((1, 5, 16, 16, 3), np.uint8)})
        is_taken = needs.cache_key().items() <= has.cache_key().items()
        assert not is_taken or needs.encoded_shapes(BatchShape(1, 5, 16, 16)).keys() <= stored.keys()


def test_a_new_branch_copies_the_blocks_that_get_its_hints_and_adds_nothing():
    plain = loading.new_weights(Denoising(config_of("wan/tiny-t2v")).model.architecture, 1)
    objective = Denoising(config_of("wan/tiny-t2v", new_branch_layers=[0, 1]))
    network, _ = objective.build_network(loading.kernels.PORTABLE)
    fitted, fresh = objective.model.fit_start(plain, loading.network_shapes(network))
    start = loading.completed(fitted, network, tuple(fresh))
    assert np.array_equal(start.read("vace_blocks.1.attn2.to_k.weight"), plain.read("blocks.1.attn2.to_k.weight"))
    assert len(fresh) == 8 and not any(start.read(name).any() for name in fresh if ".proj_" in name)
    assert all(each.requires_grad == name.startswith("vace_") for name, each in network.parameters_and_names())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tiny-t2v", {"new_branch_layers": [1]}, "must rise from 0, and stay below 2"),
        ("tiny-t2v", {"new_branch_layers": [0], "lora_rank": 2}, "no weights that a LoRA could adapt"),
        ("tiny-i2v", {"new_branch_layers": [0]}, "needs a text-to-video model"),
        ("tiny-vace", {"new_branch_layers": [0]}, "has a branch already"),
        ("tiny-t2v", {"made_controls": ["edges"]}, "made_controls is set, and this model has no VACE branch"),
        ("tiny-vace", {"lora_rank": 2, "offload_parameters": True}, "cannot be offloaded"),
        ("tiny-i2v", {"last_frame_probability": 1}, "for FLF2V and 2.2's image to video alone"),
        ("tiny-flf2v", {"last_frame_probability": 0.5}, "always given the last frame"),
    ],
)
def test_a_mistake_in_training_is_named_before_anything_is_loaded(name, changes, message):
    with pytest.raises(UserError, match=message):
        Denoising(config_of(f"wan/{name}", **changes))


def asking(name, model_options=(), **options):
    model = Denoising(config_of(name, **dict(model_options))).model
    config = resolve(SampleConfig, [Layer("The test", {"captions": ["a"]} | options)])
    return Generation(Generator(model, Defaults.of(model)), config)


def start_of(generation, earlier=()):
    model, settings, requests = generation.model, generation.settings, generation.requests
    noise = np.full((1, *latent_shape(model, settings, requests[0])), 7, np.float32)
    return starting_point(model, SampleBatch(settings, requests, [], generation.config.conditioning, earlier), noise)


@pytest.fixture
def files(tmp_path, monkeypatch):
    write_directed(tmp_path, frames=13)
    write_lossless(tmp_path / "five", numbered_frames(5))
    Image.new("RGBA", (64, 48)).save(tmp_path / "layer.png")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wan/tiny-t2v", {"video": "0.mp4"}, "takes no control video.*set strength"),
        ("wan/tiny-t2v", {"strength": 0.5}, "strength is set, and a prompt has no video"),
        ("wan/tiny-t2v", {"video": "0.mp4", "strength": 0.01}, "leaves none of 50 step"),
        ("wan/tiny-t2v", {"video": "five.mkv", "strength": 0.5}, "has 5 frame.*the sample has 9"),
        ("wan/tiny-t2v", {"video": "0.mp4", "strength": 0.5, "loop": 3}, "has 13 frame.*the sample has 17"),
        ("wan/tiny-t2v", {"video": "0.mp4", "strength": 0.5, "mask": "still.png"}, "takes no mask"),
        ("wan/tiny-t2v", {"reference_images": "tall.png"}, "takes no reference_images"),
        ("wan/tiny-t2v", {"conditioning_scale": 0.5}, "conditioning_scale does not apply"),
        ("wan/tiny-t2v", {"loop": 2, "condition_frame_length": 3}, "each loop adds something"),
        ("wan/tiny-i2v", {"reference_path": ["tall.png"], "last_image": "wide.png"}, "takes no last_image"),
        ("wan/tiny-ti2v", {"last_image": "wide.png", "image_size": (32, 32)}, "takes no last_image"),
        ("wan/tiny-flf2v", {"reference_path": ["tall.png"], "last_image": "wide.png", "loop": 2}, "one for each"),
        ("wan/tiny-flf2v", {"reference_path": ["tall.png"], "last_image": "0.mp4"}, "last_image takes images"),
        ("cogvideox/tiny-t2v", {"last_image": "wide.png"}, "takes no last_image"),
        ("opensora-v1-2/tiny", {"captions": ['a{"mask": "still.png"}']}, "takes no mask"),
        ("wan/tiny-vace", {"mask": "still.png"}, "mask is set, and there is no video"),
        ("wan/tiny-vace", {"video": "0.mp4", "mask": "five.mkv"}, "it has 5 frames, and the clip 13"),
        ("wan/tiny-vace", {"video": "0.mp4", "mask": "tall.png"}, "other proportions"),
        ("wan/tiny-vace", {"video": "0.mp4", "mask": "layer.png"}, "transparent"),
        ("wan/tiny-vace", {"video": "0.mp4", "make_control": "inpaint"}, "inpaint needs a mask"),
        ("wan/tiny-vace", {"video": "0.mp4", "make_control": "outpaint"}, "leaves no margin"),
        ("wan/tiny-vace", {"reference_path": ["0.mp4"]}, "leaves none of 9 to generate"),
        ("wan/tiny-vace", {"conditioning_scale": [1, 1, 1]}, "one for each of 2 blocks"),
    ],
)
def test_a_condition_that_would_be_ignored_or_misplaced_is_refused(files, name, options, message):
    with pytest.raises(UserError, match=message):
        asking(name, **SIZE | options)


def test_a_short_video_gives_the_sample_its_length_and_proportions_and_a_cut_one_is_mentioned(files, caplog):
    write_lossless(Path("eight"), numbered_frames(8, 90, 30))
    assert asking("wan/tiny-vace", video="eight.mkv").settings.shape == (5, 1088, 352)
    assert "Only the first 5 of the 8 frames" in caplog.text


def test_inpainting_outpainting_and_extension_grey_what_they_generate(files):
    def control(**options):
        return np.split(start_of(asking("wan/tiny-vace", **SIZE | options))["control"][0], [4, 8])

    assert control(video="0.mp4", mask="still.png")[1].any()
    kept, generated, mask = control(video="0.mp4", mask="still.png", make_control="inpaint")
    assert not generated.any() and not kept[..., :2].any() and kept[..., 2:].all() and mask[..., :2].all()
    kept, generated, mask = control(video="0.mp4", make_control="outpaint", image_size=(48, 96))
    assert not generated.any() and (kept[0, 0, 0] != 0).tolist() == [False] * 2 + [True] * 8 + [False] * 2
    assert np.array_equal(mask[0] == 1, kept[0] == 0)
    kept, generated, mask = control(reference_path=["five.mkv"], last_image="tall.png", num_frames=13)
    assert kept.any((0, 2, 3)).tolist() == [True, True, False, True] and not generated.any()


def test_a_later_loop_holds_the_last_frames_and_takes_the_next_part_of_the_video(files):
    earlier, options = [[numbered_frames(9, first=40)]], SIZE | {"loop": 2, "video": "0.mp4", "strength": 0.5}
    generation = asking("wan/tiny-t2v", **options)
    start, encode = start_of(generation, earlier), generation.model.vae.encode
    assert generation.overlap == 5 and start["edit_ratios"].tolist() == [[0, 0, 1]]
    assert (
        np.array_equal(start["latents"][0, :, :2], encode(earlier[0][0][4:])) and (start["latents"][0, :, 2] == 7).all()
    )
    assert np.array_equal(start["source"][0], encode(read_clip("0.mp4")[4:]))


def test_a_network_with_one_time_sees_held_frames_at_that_level():
    clean, noise = np.full((1, 1, 2, 1, 1), 4.0), np.full((1, 1, 2, 1, 1), -4.0)
    predict = _with_given_frames_noised(lambda latents, *_: latents, RectifiedFlow(), noise)
    assert predict(clean, np.array([250.0]), np.array([[False, True]])).ravel().tolist() == [2, 4]


def test_references_lead_a_source_video_and_prompts_with_as_many_share_a_batch(files):
    start = start_of(asking("wan/tiny-vace", **SIZE, video="0.mp4", strength=0.5, reference_images="tall.png"))
    assert start["source"].shape[2] == 4 and np.array_equal(start["source"][0, :, 0], start["control"][0, :4, 0])
    captions = ["a", 'b{"reference_images": "tall.png"}', "c"]
    generation = asking("wan/tiny-vace", **SIZE, captions=captions, batch_size=3)
    assert [[each.prompt for each in batch] for batch in generation.batches(generation.requests)] == [["a", "c"], ["b"]]


def test_a_table_of_clips_and_musubis_lines_serve_as_prompts_with_their_files(files, tmp_path):
    (tmp_path / "p.csv").write_text("\n".join([*ROWS[:2], ROWS[5]]))
    (tmp_path / "p.txt").write_text("a cat --cn pose.mp4 --ei wide.png")

    def names(asked):
        return [{key: [path.name for path in paths] for key, paths in each.files.items()} for each in asked]

    expected = [
        {"video": ["pose.mp4"], "reference_images": ["tall.png"]},
        {"video": ["pose.mp4"], "mask": ["still.png"]},
    ]
    assert names(asking("wan/tiny-vace", **SIZE, captions=[], prompt_path="p.csv").requests) == expected
    config = config_of(preview_prompt_path="p.txt")
    previews = asked_for(config.preview, config.data, Denoising(config).model)
    assert names(previews) == [{"last_image": ["wide.png"], "video": ["pose.mp4"]}]


def test_a_program_gives_videos_and_masks_in_any_usual_form(tmp_path):
    video, mask = numbered_frames(5), moving_mask(5)

    def read(**options):
        (entries,) = _with_files(_layer("The call", options), tmp_path).settings.values()
        return [read_clip(entry).tolist() for entry in entries]

    for given in (video, list(video), list(map(Image.fromarray, video)), video / 255):
        assert read(video=given) == [video.tolist()]
    for given in (mask[..., 0], mask, mask[..., 0] > 0, [Image.fromarray(each[..., 0]).convert("1") for each in mask]):
        assert read(mask=given) == [mask.tolist()]
    assert read(video=[video, video[:2]]) == [video.tolist(), video[:2].tolist()]
    with pytest.raises(UserError, match="only 0 and 1"):
        read(mask=mask // 255)


def test_a_samples_record_names_no_folder_of_its_files():
    keys = ("video", "mask", "last_image", "reference_images")
    record = for_display(dict.fromkeys(keys, "/home/a/x.png;/home/a/y.png") | {"config": {"video": {"fps": 16}}})
    assert "/home" not in json.dumps(record) and record["mask"] == "x.png;y.png"
