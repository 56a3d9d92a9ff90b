"""Wan against diffusers and transformers, which run beside it on tiny pipelines. Needs the `bench` extra."""

import inspect
from functools import cache
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from mindone_opensora import Pipeline, UserError, load_model
from mindone_opensora.backend.graph import Graph
from mindone_opensora.commands.convert import convert
from mindone_opensora.config.encoders import VaeConfig
from mindone_opensora.diffusion.loss import DenoisingLoss, loss_inputs
from mindone_opensora.diffusion.solvers import SOLVERS, Problem
from mindone_opensora.families.wan.autoencoder import WanAutoencoder
from mindone_opensora.families.wan.denoiser import WanDenoiser
from mindone_opensora.families.wan.model import Wan, sampling_schedule
from mindone_opensora.families.wan.releases import NEGATIVE_PROMPT
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.weights.sources import open_weights
from tests import wan_layouts
from tests.made_clips import FOOTAGE
from tests.parity.networks import LossAndGradients
from tests.reference_cases import IN_BF16, assert_close

diffusers = pytest.importorskip("diffusers")
torch = pytest.importorskip("torch")
from tests import wan_pipelines as tiny  # noqa: E402
from tests.parity.half_precision import expected_results  # noqa: E402

FOUR_LEVELS = [1, 0.9375, 5 / 6, 0.625]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graph_mode")]
in_fp32_only = pytest.mark.skipif(IN_BF16, reason="Whole videos are compared to within a few grey levels.")
KINDS = ("t2v", "i2v", "ti2v", "experts")
PROMPT, SIZE = "一只猫在跑，  a cat &amp; a dog", {"num_frames": 9, "height": 32, "width": 64}
GREY_LEVELS = 3


def tensors(dtype, *arrays):
    return [torch.from_numpy(array).to(dtype) for array in arrays]


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @cache
    def of(kind):
        folder = tmp_path_factory.mktemp(kind)
        theirs = tiny.saved(kind, folder)
        ours = Pipeline.from_pretrained(folder, device_target="Ascend" if IN_BF16 else "CPU", keep_text_encoder=True)
        return SimpleNamespace(folder=folder, theirs=theirs, ours=ours, model=ours._generator.model)

    return of


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Of another size and shape than the videos."""
    path = tmp_path_factory.mktemp("image") / "first.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)).save(path)
    return path


def assert_same_frames(pair, theirs=None, image=None, ours=(), only_theirs=(), **options):
    options = SIZE | {"num_inference_steps": 6, "guidance_scale": 3.0, "negative_prompt": "dull"} | options
    side = pair.model.vae.downscale
    latents = noise(1, tiny.CHANNELS, 3, SIZE["height"] // side, SIZE["width"] // side)
    start = {"image": Image.open(image)} if image else {}
    expected = tiny.frames_of(theirs or pair.theirs, PROMPT, latents, **options | start | dict(only_theirs))
    given = {name: value for name, value in options.items() if value is not None} | dict(ours)
    frames = pair.ours(
        PROMPT, latents=latents, progress_bar=False, **given, **{"reference_path": image} if image else {}
    )
    gap = np.abs(frames.astype(int) - expected).max()
    print(f"{gap} grey level(s) apart")
    assert frames.shape == expected.shape and expected.std() > 20 and gap <= GREY_LEVELS
    return frames


@in_fp32_only
def test_text_to_video(both):
    frames = assert_same_frames(both("t2v"))
    assert np.abs(assert_same_frames(both("t2v"), negative_prompt="").astype(int) - frames).max() > GREY_LEVELS
    assert_same_frames(both("t2v"), negative_prompt=None, only_theirs={"negative_prompt": NEGATIVE_PROMPT})


@in_fp32_only
@pytest.mark.parametrize("sampler", ["unipc", "euler"])
def test_each_solver_with_a_shift(both, sampler):
    scheduler = tiny.scheduler_of(7.0) if sampler == "unipc" else diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)
    theirs = diffusers.WanPipeline(**both("t2v").theirs.components | {"scheduler": scheduler})
    assert_same_frames(both("t2v"), theirs, ours={"flow_shift": 7.0, "sampler": sampler})


def on_levels(pipeline, sigmas):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    usual = scheduler.set_timesteps
    scheduler.set_timesteps = lambda *_, **__: usual(sigmas=sigmas)
    pipeline.scheduler = scheduler
    return pipeline


@in_fp32_only
@pytest.mark.parametrize(("sigmas", "given"), [(FOUR_LEVELS, "lightx2v"), ([0.98, 0.757, 0.522], None)])
def test_euler_on_given_levels(both, sigmas, given):
    theirs = on_levels(diffusers.WanPipeline(**both("t2v").theirs.components), sigmas)
    options = {"num_inference_steps": len(sigmas), "guidance_scale": 1.0 if given else 3.0}
    assert_same_frames(both("t2v"), theirs, ours={"sigmas": given or sigmas, "sampler": "euler"}, **options)


@in_fp32_only
def test_image_to_video_with_clip(both, image):
    assert_same_frames(both("i2v"), image=image)
    with pytest.raises(UserError, match="needs reference_path"):
        both("i2v").ours(PROMPT, **SIZE)


@in_fp32_only
def test_the_5b_from_text_and_from_an_image(both, image):
    pair = both("ti2v")
    assert_same_frames(pair)
    assert_same_frames(pair, diffusers.WanImageToVideoPipeline(**pair.theirs.components, expand_timesteps=True), image)
    with pytest.raises(UserError, match="multiples of 32, not 48x64"):
        pair.ours(PROMPT, **SIZE | {"height": 48})


@in_fp32_only
def test_two_experts_take_turns_in_one_network(both, image):
    pair = both("experts")
    frames = assert_same_frames(pair, image=image, guidance_scale_2=1.5)
    assert np.abs(assert_same_frames(pair, image=image).astype(int) - frames).max() > GREY_LEVELS


@pytest.mark.parametrize("steps", [1, 2, 3, 50])
@pytest.mark.parametrize("shift", [1.0, 5.0])
def test_unipc_follows_diffusers_step_by_step(steps, shift):
    def velocity(x, time):
        return np.sin(3 * x + np.floor(time) / 100).astype(np.float32)

    scheduler, expected = tiny.scheduler_of(shift), torch.from_numpy(noise(1, 2, 3, 4, 5))
    scheduler.set_timesteps(steps)
    schedule = sampling_schedule("unipc", steps, shift)
    assert np.floor(schedule.times).tolist() == scheduler.timesteps.tolist()
    problem = Problem(lambda x, t, _: velocity(x, t[0]), Wan.process, expected.numpy(), np.ones((1, 3)), None)
    ours = SOLVERS["unipc"](problem, schedule)
    for time, step in zip(scheduler.timesteps, ours, strict=True):
        expected = scheduler.step(torch.from_numpy(-velocity(expected.numpy(), time.item())), time, expected)[0]
        assert_close(step.latents, expected.numpy())


def test_diffusers_own_noise_levels_start_a_thousandth_higher_than_those_of_wans_makers():
    scheduler = diffusers.UniPCMultistepScheduler.from_config(tiny.scheduler_of(1.0).config)
    scheduler.set_timesteps(20)
    is_new = "sigmas" in inspect.signature(scheduler.set_timesteps).parameters
    assert_close(sampling_schedule("unipc", 20, 1.0).times / 1000 + 0.001 * is_new, scheduler.sigmas[:-1], 1e-5)


@pytest.mark.parametrize(("kind", "times"), [("t2v", (2,)), ("t2v", (2, 18)), ("i2v", (2,))])
def test_load_model_gives_the_transformers_prediction(both, kind, times):
    theirs = both(kind).theirs.transformer
    inputs = [noise(2, theirs.config.in_channels, 3, 4, 6), np.random.default_rng(0).integers(1000, size=times)]
    inputs += [noise(2, 512, tiny.TEXT_WIDTH), noise(2, 10, tiny.CLIP_WIDTH)] if kind == "i2v" else [noise(2, 7, 32)]

    def predict(network, dtype):
        latents, *conditions = tensors(dtype, inputs[0], *inputs[2:])
        return {"prediction": network(latents, torch.from_numpy(inputs[1]), *conditions).sample}

    expected = expected_results(predict, theirs, both(kind).folder / "transformer")["prediction"]
    assert_close(load_model(both(kind).folder / "transformer")(*map(ms.Tensor, inputs)), expected)


@pytest.mark.parametrize("kind", ["i2v", "ti2v"])
def test_the_loss_and_every_gradient(both, kind):
    """The 5B's first sample is given its first frame, which then has the time 0 and no part in the loss."""
    theirs, by_frame = both(kind).theirs.transformer, kind == "ti2v"
    clean, drawn, time = noise(2, 4, 3, 4, 6), noise(2, 4, 3, 4, 7)[..., :6].copy(), np.array([310.5, 999], np.float32)
    noisy = np.array([[not by_frame, 1, 1], [1, 1, 1]], np.float32)
    text, image, tokens = noise(2, 512, tiny.TEXT_WIDTH), noise(2, 8, 3, 4, 6), noise(2, 10, tiny.CLIP_WIDTH)
    sigma = (time[:, None] * noisy)[:, None, :, None, None] / 1000
    mixed = (1 - sigma) * clean + sigma * drawn
    arguments = (mixed, np.repeat(time[:, None] * noisy, 6, 1), text)
    if not by_frame:
        arguments = (np.concatenate([mixed, image], 1), time, text, tokens)

    def differentiated(network, dtype):
        latents, *conditions = tensors(dtype, arguments[0], *arguments[2:])
        prediction = network(latents, torch.from_numpy(arguments[1]), *conditions).sample
        errors = (prediction - torch.from_numpy(drawn - clean)).square()
        mean = (errors[0, :, int(by_frame) :].mean() + errors[1].mean()) / 2
        mean.backward()
        return {"loss": mean, **{name: parameter.grad for name, parameter in network.named_parameters()}}

    expected = expected_results(differentiated, theirs, both(kind).folder / "transformer")
    network = load_model(both(kind).folder / "transformer")
    parameters, loss = named_parameters(network), DenoisingLoss(WanDenoiser(network, by_frame))
    inputs = {"latents": clean, "noise": drawn, "timestep": time, "x_mask": noisy}
    inputs |= {"text": text, "image": image, "image_tokens": tokens}
    graph = Graph(LossAndGradients(loss, parameters.values()), loss.inputs, dynamic=False)
    (value, _), gradients = graph(loss_inputs(Wan.process, inputs))
    assert_close(value, expected["loss"])
    assert parameters.keys() == dict(theirs.named_parameters()).keys()
    for name, gradient in zip(parameters, gradients, strict=True):
        # The keys' biases shift all scores of a query alike where no norm follows, which leaves only rounding.
        assert_close(gradient, expected[name], 1e-3, absolute=1e-7, name=name)


@pytest.mark.parametrize(("kind", "tile"), [("i2v", None), ("i2v", 32), ("ti2v", None)])
def test_the_vae_in_chunks_and_tiles(both, kind, tile):
    """In fp32 a card's convolutions round their operands about as fp16 does. By default it decodes in bf16."""
    usual, folder = both(kind).model.vae.codec, both(kind).folder / "vae"
    codec = WanAutoencoder(VaeConfig(vae_checkpoint=str(folder), vae_dtype="fp32")).codec if IN_BF16 else usual
    video = np.tanh(noise(1, 3, 13, 48, 64))
    latents = noise(1, tiny.CHANNELS, 4, *(side // both(kind).model.vae.downscale for side in (48, 64)))

    @torch.no_grad()
    def both_ways(vae, dtype):
        if tile:
            vae.enable_tiling(tile, tile, 24, 24)
        pixels, codes = tensors(dtype, video, latents)
        return {"moments": vae.encode(pixels).latent_dist.parameters, "video": vae.decode(codes).sample.clamp(-1, 1)}

    expected = expected_results(both_ways, tiny.build(kind).vae, folder, torch.float16)
    assert_close(usual.encode(video, tile), expected["moments"])
    assert_close(codec.decode(latents, tile).clip(-1, 1), expected["video"])
    if IN_BF16:
        expected = expected_results(both_ways, tiny.build(kind).vae, folder)
        assert_close(usual.decode(latents, tile).clip(-1, 1), expected["video"])


def test_the_new_vae_has_tiles_too(both):
    """diffusers' crash, so the first tile, which is blended with nothing, is compared with that part alone."""
    codec, latents = both("ti2v").model.vae.codec, noise(1, 4, 2, 5, 7)
    tiled = codec.decode(latents, 64)
    assert tiled.shape == (1, 3, 5, 80, 112) and codec.encode(tiled, 64).shape == (1, 8, 2, 5, 7)
    assert_close(tiled[..., :48, :48], codec.decode(latents[..., :4, :4])[..., :48, :48])


def test_umt5_with_chinese_and_a_prompt_that_is_cut(both):
    pair, prompts = both("t2v"), [PROMPT, "", "a b " * 200]

    def embed(encoder, dtype):
        theirs = diffusers.WanPipeline(**pair.theirs.components | {"text_encoder": encoder})
        return {"text": theirs._get_t5_prompt_embeds(prompts, max_sequence_length=512, device="cpu")}

    expected = expected_results(embed, pair.theirs.text_encoder, pair.folder / "text_encoder")["text"]
    embeddings = pair.model.text.embed(prompts)
    assert [len(rows) for rows in embeddings] == [21, 1, 512]
    for rows, padded in zip(embeddings, expected, strict=True):
        assert_close(np.pad(rows, ((0, 512 - len(rows)), (0, 0))), padded)


def test_clip(both, image):
    with torch.no_grad():
        expected = both("i2v").theirs.encode_image(Image.open(image), "cpu").numpy()
    (condition,) = both("i2v").model.conditions
    assert_close(condition.tokenizer.tokens([np.asarray(Image.open(image))]), expected)


@pytest.mark.long
def test_diffusers_reads_the_original_names_that_we_write_and_read(both, tmp_path):
    from diffusers.loaders import single_file_utils as converters

    pair = both("i2v")
    convert(str(pair.folder), tmp_path / "wan.safetensors", layout="comfyui")
    theirs = converters.convert_wan_transformer_to_diffusers(load_file(tmp_path / "wan.safetensors"))
    expected = pair.theirs.transformer.state_dict()
    assert theirs.keys() == expected.keys() and all(np.array_equal(theirs[name], expected[name]) for name in theirs)

    state = tiny.filled(diffusers.AutoencoderKLWan(base_dim=4)).state_dict()
    original = wan_layouts.original_vae(state, 2, is_new=False)
    torch.save(original, tmp_path / "Wan2.1_VAE.pth")
    theirs, ours = converters.convert_wan_vae_to_diffusers(original), open_weights(tmp_path / "Wan2.1_VAE.pth")
    assert theirs.keys() == ours.shapes.keys() and all(np.array_equal(ours.read(name), theirs[name]) for name in theirs)


@in_fp32_only
def test_a_lora_that_was_trained_here_gives_the_same_frames_in_diffusers(both, tmp_path, script):
    pair = both("t2v")
    options = (
        "--train_steps 3 --lora_rank 4 --lora_alpha 2 --start_learning_rate 0.05 --image_size 32 64 --num_frames 1"
    )
    paths = ("--model_path", pair.folder, "--csv_path", FOOTAGE / "all.csv", "--output_path", tmp_path / "run")
    script("train", f"-c wan/tiny-t2v {options} --vae_checkpoint None --t5_model_name_or_path None", *paths)
    ours = Pipeline.from_pretrained(
        pair.folder, lora_path=tmp_path / "run", lora_strength=0.8, device_target="CPU", keep_text_encoder=True
    )
    ours._generator.model = pair.model  # whose encoders are compiled already
    for layout in ("diffusers", "comfyui"):
        convert(str(tmp_path / "run"), tmp_path / layout, layout=layout)
        theirs = tiny.build("t2v")
        theirs.load_lora_weights(tmp_path / layout, weight_name="pytorch_lora_weights.safetensors")
        scale = {"attention_kwargs": {"scale": 0.8}}
        frames = assert_same_frames(SimpleNamespace(**vars(pair) | {"ours": ours}), theirs, only_theirs=scale)
    assert np.abs(assert_same_frames(pair).astype(int) - frames).max() > 5 * GREY_LEVELS


@in_fp32_only
@pytest.mark.long
def test_a_students_export_gives_the_frames_of_its_run_in_diffusers(both, tmp_path, script):
    """Its teacher is a LoRA of another rank and alpha, on fewer layers."""
    pair, teacher, student = both("t2v"), tmp_path / "teacher", tmp_path / "student"
    options = "--train_steps 3 --lora_rank 4 --lora_alpha 2 --lora_targets to_q to_v --start_learning_rate 0.05"
    options += " --image_size 32 64 --num_frames 1 --vae_checkpoint None --t5_model_name_or_path None"
    paths = ("--model_path", pair.folder, "--csv_path", FOOTAGE / "all.csv")
    script("train", f"-c wan/tiny-t2v {options}", *paths, "--output_path", teacher)
    options = "--train_steps 4 --critic_updates 2 --lora_rank 3 --start_learning_rate 0.05 --max_lost_share 0.4"
    script("distill", f"{options} --use_recompute False --ckpt_path", teacher, *paths[2:], "--output_path", student)
    frames = {}
    for run, sigmas in ((teacher, {"sigmas": "lightx2v"}), (student, {})):
        ours = Pipeline.from_pretrained(run, device_target="CPU", keep_text_encoder=True)
        ours._generator.model = pair.model
        convert(str(run), tmp_path / "export")
        theirs = on_levels(tiny.build("t2v"), FOUR_LEVELS)
        theirs.load_lora_weights(tmp_path / "export", weight_name="pytorch_lora_weights.safetensors")
        unset = {"num_inference_steps": None, "guidance_scale": None, "only_theirs": {"guidance_scale": 1.0}}
        unset["only_theirs"]["num_inference_steps"] = 4
        frames[run] = assert_same_frames(SimpleNamespace(**vars(pair) | {"ours": ours}), theirs, ours=sigmas, **unset)
    assert np.abs(frames[student].astype(int) - frames[teacher]).max() > 5 * GREY_LEVELS
