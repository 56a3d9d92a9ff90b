import copy
import dataclasses
import json
from functools import cache, partial

import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.conditioning import images
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.diffusion.loss import DenoisingLoss, loss_inputs
from mindone_opensora.families.cogvideox.architecture import CogVideoXConfig
from mindone_opensora.families.cogvideox.encoders import CogVideoXCodec
from mindone_opensora.families.cogvideox.model import CogVideoX
from mindone_opensora.families.cogvideox.options import PipelineConfig
from mindone_opensora.families.cogvideox.schedule import SchedulerConfig
from mindone_opensora.families.cogvideox.transformer import CogVideoXTransformer
from mindone_opensora.families.cogvideox.vae import CogVideoXVAE, CogVideoXVAEConfig
from mindone_opensora.layers.lora import attach
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import Prompts
from mindone_opensora.modeling.request import REFERENCES, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.sampling.sampler import LatentSampler
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.embeddings import Embeddings
from mindone_opensora.weights import lora
from mindone_opensora.weights.identify import identify, recognise
from mindone_opensora.weights.lora.files import read_lora
from mindone_opensora.weights.store import Weights
from tests.parity.networks import KERNELS, LossAndGradients, formula_weights, network_of
from tests.reference_cases import ROOT, Case, assert_close, each_case, find_cases

pytestmark = pytest.mark.usefixtures("graph_mode")
FOLDER = "cogvideox"
LOOSE = 5e-4  # for gradients and sampling runs


def cases(kind):
    """`each_case`, for cases that have a manifest for each of several networks."""
    found = find_cases(FOLDER, lambda meta: meta.get("kind") == kind)
    return pytest.mark.parametrize("case", [pytest.param(case, id=case.path.stem) for case in found])


def part(case, name):
    if isinstance(case["manifest"], str):
        return case
    return Case(case.path, {**case.meta, "config": case["config"][name], "manifest": case["manifest"][name]})


def parsed(config_class, fields):
    return loading.parse_architecture(config_class, fields, "The case")


def transformer_of(case):
    return network_of(part(case, "transformer"), CogVideoXConfig, CogVideoXTransformer)


@cache
def shared_codec(vae):
    return CogVideoXCodec(vae, tiling=False)


def codec_of(case, tiling=False):
    """Cases whose VAEs differ only in what the host reads share the compiled graphs."""
    own = part(case, "vae")
    host_fields = ("sample_height", "sample_width", "scaling_factor", "invert_scale_latents")
    network = {name: value for name, value in own["config"].items() if name not in host_fields}
    vae = network_of(Case(own.path, {**own.meta, "config": network}), CogVideoXVAEConfig, CogVideoXVAE)
    codec = copy.copy(shared_codec(vae))
    codec.config, codec.tiling = parsed(CogVideoXVAEConfig, own["config"]), tiling
    return codec


def numbered(case, prefix):
    found = {int(key.removeprefix(prefix)): value for key, value in case.tensors.items() if key.startswith(prefix)}
    assert found
    return found.items()


def model_inputs(model, data):
    latents = data["in.hidden_states"]
    tables = model.config.tables(latents.shape[1], *latents.shape[3:])
    if "in.rope_cos" in data:
        tables["rotation"] = np.stack((data["in.rope_cos"], data["in.rope_sin"]))
    arrays = (latents, data["in.encoder_hidden_states"], data["in.timestep"])
    optional = (tables.get("rotation"), tables.get("positions"), data.get("in.ofs"))
    return [None if array is None else Tensor(array) for array in (*arrays, *optional)]


class WithStages(nn.Cell):
    def __init__(self, model):
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, latents, text, timestep, rotation, positions, ofs):
        condition = self.model.condition(timestep, ofs)
        tokens = self.model.patch_embed(latents, text, positions)
        turns = self.model.turns(rotation, text)
        first = self.model.transformer_blocks[0](tokens, ops.silu(condition), tokens[0, text.shape[1] :, 0], *turns)
        output = self.model(latents, text, timestep, rotation, positions, ofs)
        return condition, tokens, first[:, : text.shape[1]], first[:, text.shape[1] :], output


@pytest.mark.slow
@each_case(FOLDER, "cogvideox_transformer")
def test_forward(case):
    model = transformer_of(case)
    results = WithStages(model)(*model_inputs(model, case.tensors))
    names = ("mid.conditioning", "mid.tokens", "mid.block0_text", "mid.block0_video", "out.sample")
    for name, result in zip(names, results, strict=True):
        assert_close(result, case.tensors[name], name=name)


@cases("cogvideox_rotary_tables")
def test_rotary_tables(case):
    for name, entry in case["config"].items():
        config = parsed(CogVideoXConfig, {**entry, "use_rotary_positional_embeddings": True})
        size = (entry[f"latent_{axis}"] for axis in ("frames", "height", "width"))
        table = config.tables(*size, sampling=entry["prepared_by"] == "sampler")["rotation"]
        assert table.shape[1] == entry["total_rows"]
        for wave, values in zip(("cos", "sin"), table, strict=True):
            assert_close(values[case.tensors[f"in.{name}.rows"]], case.tensors[f"out.{name}.{wave}"], name=name)


@cases("cogvideox_sincos_table")
def test_additive_table(case):
    config = parsed(CogVideoXConfig, case["config"])
    rows = case.tensors["in.rows"] - config.max_text_seq_length
    table = config.additive_table(config.sample_grid)
    assert_close(np.where(rows[:, None] < 0, 0, table[rows]), case.tensors["out.table"])


@cases("cogvideox_scheduler_tables")
def test_schedule(case):
    schedule = parsed(SchedulerConfig, case["config"])
    for key, expected in case.tensors.items():
        what, _, setting = key.removeprefix("out.").partition("_shift_")
        shift, plain, _ = setting.partition("_no_rescale")
        alphas = dataclasses.replace(schedule, snr_shift_scale=float(shift), rescale_betas_zero_snr=not plain).alphas
        assert_close(1 / (1 - alphas) if what == "loss_weight" else alphas, expected, 1e-6, name=key)
        for time, exact in case["float64"].get(key.removeprefix("out."), {}).items():
            assert alphas[int(time)] == pytest.approx(exact, rel=1e-9, abs=0)
    for name, expected in case["timesteps"].items():
        spacing, steps = name.split("_")
        assert dataclasses.replace(schedule, timestep_spacing=spacing).timesteps(int(steps)) == expected


def test_trailing_timesteps_are_upstreams_without_its_stray_last_one():
    for steps in range(1, 201):
        upstreams = np.round(np.arange(1000, 0, -1000 / steps)).astype(int) - 1
        assert SchedulerConfig().timesteps(steps) == list(upstreams[upstreams >= 0])


@pytest.mark.slow
@each_case(FOLDER, "cogvideox_vae_encode")
def test_vae_encodes(case):
    for frames, expected in numbered(case, "out.moments_"):
        assert_close(codec_of(case).raw_moments(case.tensors["in.video"][:, :, :frames]), expected, name=str(frames))


@pytest.mark.slow
@each_case(FOLDER, "cogvideox_vae_encode")
def test_vae_encodes_bytes_as_it_does_floats(case):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 17, 16, 8, 3), np.uint8)
    floats = pixels.transpose(0, 4, 1, 2, 3).astype(np.float32) / 127.5 - 1
    codec = codec_of(case)
    assert_close(codec.moments(pixels), np.concatenate([codec.moments(clip[None]) for clip in floats]), 1e-6)


@pytest.mark.slow
@each_case(FOLDER, "cogvideox_vae_decode")
def test_vae_decodes(case):
    for frames, expected in numbered(case, "out.video_"):
        assert_close(codec_of(case).decode(case.tensors["in.latent"][:, :, :frames]), expected, name=str(frames))


@pytest.mark.slow
@each_case(FOLDER, "cogvideox_vae_tiled")
def test_vae_with_tiles(case):
    codec, data = codec_of(case, tiling=True), case.tensors
    assert_close(codec.raw_moments(data["in.video_small"].repeat(8, 3).repeat(8, 4)), data["out.moments"])
    video = codec.decode(data["in.latent"])
    assert list(video.shape) == case["video_shape"]
    assert_close(video[:, :, ::4, ::3, ::3], data["out.video_sub"])


def family_of(case, network):
    """It has the case's VAE, if there is one. Upstream's trainer does not invert the scale of an image."""
    untrained = {"vae_checkpoint": "random:tiny", "t5_model_name_or_path": "random:tiny"}
    scheduler = parsed(SchedulerConfig, case["config"]["scheduler"])
    family = CogVideoX(network.config, PipelineConfig(**untrained, invert_image_scale=False), scheduler)
    if "vae" in case["config"]:
        family.vae.codec = codec_of(case)
        family.vae.architecture = family.vae.codec.config
    return family


class Draws:
    """Stands in for a random generator, and gives these values in turn."""

    def __init__(self, *values):
        self.values = iter(values)

    def standard_normal(self, shape, dtype):
        values = next(self.values)
        assert values.shape == tuple(shape)
        return values

    def normal(self, mean, deviation):
        return next(self.values)

    def integers(self, end, size):
        return next(self.values)


class BareDenoising(Denoising):
    """It has no config, which the draws for a held-out batch do not need."""

    def __init__(self, model):
        self.model, self._dynamic = model, True
        self._embeddings = Embeddings(model, seed=0)


def drawn_from(case, family):
    """Return the clips' shape, and what the objective makes of the case's latents, image and random values."""
    data, space = case.tensors, family.vae.space
    mean = data["in.encoded_videos"] / space.scaling_factor
    count, _, frames, height, width = mean.shape
    shape, zeros = (4 * frames - 3, space.downscale * height, space.downscale * width), np.zeros_like(mean)
    draws, conditions = [zeros, data["in.noise"].swapaxes(1, 2), data["in.timesteps"]], {}
    if family.architecture.takes_image:
        conditions["start_image"] = 127.5 * (np.moveaxis(data["in.images"], 1, -1)[:, None] + 1)
        draws += [data["in.image_log_sigma"].item(), data["in.image_noise"], data["in.image_posterior_noise"]]
    micro, blank = MicroBatch(0, 0, shape, tuple(range(count))), [""] * count
    stored = {"moments": np.concatenate([mean, zeros], 1), "text": list(data["in.prompt_embedding"])}
    batch = LoadedBatch(micro, micro.clips, blank, blank, np.full(count, 8.0), conditions=conditions, **stored)
    return shape, BareDenoising(family).draw(batch, Draws(*draws), held_out=True)


def check_loss_and_gradients(case, model, prefix="grad.", adapters=None):
    """With recomputation. Dynamic shapes take longer to compile, so only the forms with the most inputs have them."""
    data, config, family = case.tensors, model.config, family_of(case, model)
    shape, drawn = drawn_from(case, family)
    for block in model.units():
        block.recompute()
    trainable = {name: value for name, value in named_parameters(adapters or model).items() if value.requires_grad}
    loss = DenoisingLoss(family.denoiser(model, shape, sampling=False))
    graph = Graph(LossAndGradients(loss, trainable.values()), loss.inputs, dynamic=config.takes_image)
    (value, by_sample), gradients = graph(loss_inputs(family.process, drawn))
    assert_close(to_array(value).reshape(1), data["out.loss"])
    assert_close(to_array(by_sample).mean(keepdims=True), data["out.loss"])
    gradients = dict(zip(trainable, map(to_array, gradients), strict=True))
    for key in (key for key in data if key.startswith("grad.")):
        assert_close(gradients[key.removeprefix(prefix)], data[key], LOOSE, name=key)
    norm = np.linalg.norm([np.linalg.norm(gradient.astype(np.float64)) for gradient in gradients.values()])
    assert_close([norm], data["out.grad_norm"], LOOSE)


@pytest.mark.slow
@cases("cogvideox_loss")
def test_loss_and_gradients(case):
    check_loss_and_gradients(case, transformer_of(case))


def adapter_of(case, alpha):
    adapter = read_lora(ROOT / FOLDER / case["config"]["lora"]["file"])
    return dataclasses.replace(adapter, config=adapter.config | {"lora_alpha": alpha}) if alpha else adapter


def unloaded_transformer(case):
    return CogVideoXTransformer(parsed(CogVideoXConfig, case["config"]["transformer"]), KERNELS)


@pytest.mark.slow
@cases("cogvideox_lora_forward")
def test_merged_adapter(case):
    base, model = formula_weights(part(case, "transformer")), unloaded_transformer(case)
    trained, loaded = (lora.merge(base, adapter_of(case, a)) for a in (case["config"]["lora"]["lora_alpha"], None))
    for name, weights in (("base", base), ("training_scale", trained), ("loaded", loaded)):
        output = loading.load_into(model, weights)(*model_inputs(model, case.tensors))
        assert_close(output, case.tensors[f"out.sample_{name}"], name=name)
    (fused,) = (key for key in case.tensors if key.startswith("out.fused."))
    assert_close(loaded.read(fused.removeprefix("out.fused.")), case.tensors[fused])


@pytest.mark.slow
@cases("cogvideox_lora_loss")
def test_adapter_loss_and_gradients(case):
    settings, model = case["config"]["lora"], unloaded_transformer(case)
    adapters = attach(
        model, dict.fromkeys(settings["target_modules"], settings["rank"]), settings["lora_alpha"], KERNELS
    )
    loading.load_into(adapters.base, formula_weights(part(case, "transformer")))
    loading.load_into(adapters, adapter_of(case, settings["lora_alpha"]))
    check_loss_and_gradients(case, model, "grad.transformer.", adapters)


@cache
def shared_sampler(network):
    return LatentSampler(None, network, dynamic=not network.config.takes_image and network.is_rotary)


def noise_of(data, steps, video, position):
    """Each step has a position from 1, and the image has the one after them."""
    if position == steps + 1:
        return Draws(data["in.image_posterior_noise"][video : video + 1])
    return Draws(data["in.step_noise"][position - 1, video].swapaxes(0, 1))


@pytest.mark.slow
@cases("cogvideox_sample")
def test_sampling(case, monkeypatch):
    network, data, asked = transformer_of(case), case.tensors, case["config"]["sampling"]
    family, sampler = family_of(case, network), copy.copy(shared_sampler(network))
    sampler.model, codec = family, family.vae.codec
    settings = SampleSettings(
        frames=asked["num_frames"],
        height=asked["height"],
        width=asked["width"],
        steps=asked["num_inference_steps"],
        guidance=asked["guidance_scale"],
        sampler=asked["scheduler"],
        dynamic_guidance=asked["use_dynamic_cfg"],
    )
    assert family.schedule(settings).times.tolist() == case["timesteps"]
    weights = [family.guidance_weight(settings, time) for time in case["timesteps"]]
    assert weights == pytest.approx(case["guidance_per_step"], rel=1e-6)

    start, kept = data["in.latents"].swapaxes(1, 2), codec.config.latent_frames(settings.frames)
    assert start.shape[1:] == family.latent_shape(settings.shape)
    # No file could hold the case's images, which are floats. So each video's number stands for its path.
    monkeypatch.setattr(images, "_fitted", lambda video, *_: data["in.image"][video, :, None])
    requests = [SampleRequest("", ("",), {REFERENCES: (video,)}) for video in range(len(start))]
    sources = [partial(noise_of, data, settings.steps, video) for video in range(len(start))]
    batch = SampleBatch(settings, requests, sources)
    if network.config.takes_image:
        (condition,) = family.conditions
        assert_close(condition.for_sampling(batch, {})["image"][:, :, 0], data["mid.image_latents"][:, 0])
    (negative,) = data["in.negative_prompt_embeds"]
    problem = sampler.problem(batch, Prompts(list(data["in.prompt_embeds"]), negative), start)
    trajectory = list(sampler.steps(problem, settings))
    for step, expected in zip(trajectory, data["out.trajectory"], strict=True):
        assert_close(step.latents.swapaxes(1, 2), expected, LOOSE)
    video = codec.decode(trajectory[-1].latents[:, :, -kept:] / codec.config.scaling_factor)
    assert list(video.shape) == case["video_shape"]
    assert_close(video[:, :, ::2, ::4, ::4], data["out.video_sub"], LOOSE)


def full_size_models():
    def lists_models(meta):
        return all(isinstance(entry, dict) and "num_parameters" in entry for entry in meta.values())

    return [
        pytest.param(entry, id=name) for case in find_cases(FOLDER, lists_models) for name, entry in case.meta.items()
    ]


@pytest.mark.parametrize("entry", full_size_models())
def test_full_size_manifest_and_released_settings(entry):
    manifest = {name: tuple(shape) for name, shape in json.loads((ROOT / entry["manifest"]).read_text()).items()}
    is_vae = recognise(manifest).name == CogVideoXVAEConfig.kind
    classes = (CogVideoXVAEConfig, CogVideoXVAE) if is_vae else (CogVideoXConfig, CogVideoXTransformer)
    config = parsed(classes[0], entry["config"])
    network = classes[1](config, KERNELS)
    assert loading.network_shapes(network) == manifest
    assert sum(p.size for p in named_parameters(network).values() if p.requires_grad) == entry["num_parameters"]
    stated = {"scaling_factor": config.scaling_factor} if is_vae else {}
    assert parsed(classes[0], identify(Weights("The manifest", manifest, None), stated)[1]) == config
