"""Last frames, VACE and video to video against diffusers, on tiny pipelines. Needs the `bench` extra."""

from functools import cache, partial
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from mindone_opensora import Pipeline, UserError, load_model
from mindone_opensora.backend.graph import Graph
from mindone_opensora.commands.convert import convert
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.diffusion.loss import DenoisingLoss, loss_inputs
from mindone_opensora.families.wan.denoiser import VaceDenoiser, WanDenoiser
from mindone_opensora.families.wan.model import Wan
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.frames import as_frames
from mindone_opensora.media.write import write_lossless
from mindone_opensora.modeling.request import SampleBatch
from mindone_opensora.sampling.generation import Generation
from tests.made_clips import FOOTAGE
from tests.parity.networks import LossAndGradients
from tests.reference_cases import IN_BF16, assert_close

diffusers = pytest.importorskip("diffusers")
torch = pytest.importorskip("torch")
from tests import wan_pipelines as tiny  # noqa: E402
from tests.parity.half_precision import expected_results  # noqa: E402
from tests.parity.test_wan import GREY_LEVELS, PROMPT, SIZE, in_fp32_only, noise, tensors  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graph_mode")]
SCALES = np.array([0.7, 1.6], np.float32)
OPTIONS = SIZE | {"num_inference_steps": 6, "guidance_scale": 3.0, "negative_prompt": "dull"}


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


VIDEO = pixels(9, 32, 64)
_TIME, _ROW, _COLUMN = np.indices((9, 32, 64))
SOFT_MASK = (255 * np.clip(1.5 - np.hypot(_ROW - 16, _COLUMN - 12 - 5 * _TIME) / 12, 0, 1)).astype(np.uint8)
REFERENCES = [Image.fromarray(pixels(45, 30, seed=1)), Image.fromarray(pixels(21, 150, seed=2))]
FIRST, LAST = (Image.fromarray(pixels(50, 70, seed=seed)) for seed in (3, 4))


def images(frames):
    return [Image.fromarray(frame).convert("RGB") for frame in frames]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """All kinds have the same text encoder and VAE, which are compiled once."""
    first = []

    @cache
    def of(kind):
        folder = tmp_path_factory.mktemp(kind)
        theirs = tiny.saved(kind, folder)
        ours = Pipeline.from_pretrained(folder, device_target="Ascend" if IN_BF16 else "CPU", keep_text_encoder=True)
        first.append(model := ours._generator.model)
        model.text, model.vae.codec = first[0].text, first[0].vae.codec
        return SimpleNamespace(folder=folder, theirs=theirs, ours=ours, model=model)

    return of


def assert_same(frames, expected):
    gap = np.abs(frames.astype(int) - expected).max()
    print(f"{gap} grey level(s) apart")
    assert frames.shape == expected.shape and expected.std() > 20 and gap <= GREY_LEVELS
    return frames


def assert_same_frames(pair, **given):
    """diffusers takes videos as lists of images, and we take them as arrays too."""
    latents = noise(1, tiny.CHANNELS, 3 + len(given.get("reference_images", ())), 4, 8)
    as_lists = {name: images(value) if name in ("video", "mask") else value for name, value in given.items()}
    expected = tiny.frames_of(pair.theirs, PROMPT, latents, **OPTIONS, **as_lists)
    return assert_same(pair.ours(PROMPT, latents=latents, progress_bar=False, **OPTIONS, **given), expected)


def saved(stem, given):
    return str(write_lossless(stem, as_frames(given, "It")))


def inputs_for(pair, files):
    config = resolve(SampleConfig, [Layer("The test", SIZE | files | {"captions": ["a"]})])
    generation = Generation(pair.ours._generator, config)
    return pair.model.conditions[0].for_sampling(SampleBatch(generation.settings, generation.requests, []), {})


def apart(frames, others):
    return np.abs(frames.astype(int) - others).max() > 3 * GREY_LEVELS


def test_load_model_gives_vaces_prediction_and_with_zero_scales_the_plain_models(both, tmp_path):
    pair, time = both("vace"), np.array([17, 803])
    latents, text, control = noise(2, 4, 3, 4, 6), noise(2, 7, 32), noise(2, 72, 3, 4, 6)

    def predict(network, dtype):
        given = tensors(dtype, latents, text, control, SCALES)
        return {"prediction": network(given[0], torch.from_numpy(time), given[1], None, *given[2:]).sample}

    expected = expected_results(predict, pair.theirs.transformer, pair.folder / "transformer")["prediction"]
    network, inputs = load_model(pair.folder / "transformer"), list(map(ms.Tensor, (latents, time, text)))
    assert_close(network(*inputs, ms.Tensor(control), ms.Tensor(SCALES)), expected)

    plain = diffusers.WanTransformer3DModel(**tiny.TRANSFORMER | {"num_layers": 3})
    plain.load_state_dict({k: v for k, v in pair.theirs.transformer.state_dict().items() if "vace_" not in k})
    plain.save_pretrained(tmp_path)
    without_branch, unscaled = load_model(tmp_path), (*inputs, ms.Tensor(control), ms.Tensor(0 * SCALES))
    ms.set_context(mode=ms.PYNATIVE_MODE)  # the compiler regroups sums, and so moves the last bit of either network
    try:
        assert np.array_equal(network(*unscaled).asnumpy(), without_branch(*inputs).asnumpy())
    finally:
        ms.set_context(mode=ms.GRAPH_MODE)


@pytest.mark.parametrize("kind", ["vace", "flf2v"])
def test_the_loss_and_every_gradient(both, kind):
    clean, drawn, time = noise(2, 4, 3, 4, 6), noise(2, 4, 3, 4, 7)[..., :6].copy(), np.array([310.5, 999], np.float32)
    text, control = noise(2, 512, tiny.TEXT_WIDTH), noise(2, 72, 3, 4, 6)
    image, tokens = noise(2, 8, 3, 4, 6), noise(2, 20, tiny.CLIP_WIDTH)
    sigma = time.reshape(2, 1, 1, 1, 1) / 1000
    mixed = (1 - sigma) * clean + sigma * drawn

    def differentiated(network, dtype):
        if kind == "vace":
            latents, *conditions = tensors(dtype, mixed, text, control, SCALES)
            conditions.insert(1, None)
        else:
            latents, *conditions = tensors(dtype, np.concatenate([mixed, image], 1), text, tokens.reshape(4, 10, -1))
        mean = (
            (network(latents, torch.from_numpy(time), *conditions).sample - torch.from_numpy(drawn - clean))
            .square()
            .mean()
        )
        mean.backward()
        return {"loss": mean, **{name: parameter.grad for name, parameter in network.named_parameters()}}

    theirs, folder = both(kind).theirs.transformer, both(kind).folder / "transformer"
    expected, network = expected_results(differentiated, theirs, folder), load_model(folder)
    parameters = named_parameters(network)
    loss = DenoisingLoss(VaceDenoiser(network) if kind == "vace" else WanDenoiser(network, False))
    inputs = {"latents": clean, "noise": drawn, "timestep": time, "x_mask": np.ones((2, 3)), "text": text}
    inputs |= {"image": image, "image_tokens": tokens, "control": control, "control_scales": SCALES}
    graph = Graph(LossAndGradients(loss, parameters.values()), loss.inputs, dynamic=False)
    (value, _), gradients = graph(loss_inputs(Wan.process, inputs))
    assert_close(value, expected["loss"])
    assert parameters.keys() == dict(theirs.named_parameters()).keys()
    for name, gradient in zip(parameters, gradients, strict=True):
        assert_close(gradient, expected[name], 1e-3, absolute=1e-7, name=name)


@in_fp32_only
@pytest.mark.parametrize("count", [0, 1, 2])
def test_the_control_for_a_soft_moving_mask_and_references(both, tmp_path, count):
    pair, references = both("vace"), REFERENCES[:count]
    with torch.no_grad():
        given = (images(VIDEO), images(SOFT_MASK), references or None)
        video, mask, fitted = pair.theirs.preprocess_conditions(*given, 1, 32, 64, 9, torch.float32, "cpu")
        parts = pair.theirs.prepare_video_latents(video, mask, fitted), pair.theirs.prepare_masks(mask, fitted)

    files = {"video": saved(tmp_path / "video", VIDEO), "mask": saved(tmp_path / "mask", images(SOFT_MASK))}
    files["reference_images"] = [saved(tmp_path / str(place), each) for place, each in enumerate(references)]
    ours = inputs_for(pair, files)["control"]
    assert ours.shape == (1, 72, 3 + count, 4, 8)
    assert_close(ours, torch.cat(parts, 1).numpy())


@in_fp32_only
def test_vace_from_text_a_control_a_mask_and_references(both):
    pair = both("vace")
    alone, controlled = assert_same_frames(pair), assert_same_frames(pair, video=VIDEO)
    masked = assert_same_frames(pair, video=VIDEO, mask=SOFT_MASK)
    scaled = assert_same_frames(pair, video=VIDEO, mask=SOFT_MASK, conditioning_scale=SCALES.tolist())
    assert apart(alone, controlled) and apart(controlled, masked) and apart(masked, scaled)
    assert_same_frames(pair, video=VIDEO, mask=SOFT_MASK, reference_images=REFERENCES, conditioning_scale=0.5)


@in_fp32_only
def test_vace_with_two_experts(both):
    assert apart(assert_same_frames(both("vace-experts"), video=VIDEO), assert_same_frames(both("vace"), video=VIDEO))


@in_fp32_only
@pytest.mark.parametrize("kind", ["flf2v", "experts"])
def test_a_first_and_a_last_frame(both, kind, tmp_path):
    pair = both(kind)
    assert_same_frames(pair, image=FIRST, last_image=LAST)
    with torch.no_grad():  # the frames of a tiny model hardly depend on the last image, so its input is compared too
        first, last = (pair.theirs.video_processor.preprocess(each, 32, 64) for each in (FIRST, LAST))
        _, expected = pair.theirs.prepare_latents(first, 1, 4, 32, 64, 9, torch.float32, "cpu", last_image=last)
    files = {"reference_path": [saved(tmp_path / "first", FIRST)], "last_image": saved(tmp_path / "last", LAST)}
    assert_close(inputs_for(pair, files)["image"], expected.numpy())
    if kind == "flf2v":
        with pytest.raises(UserError, match="needs last_image"):
            both(kind).ours(PROMPT, image=FIRST, **SIZE)


@in_fp32_only
@pytest.mark.parametrize("strength", [0.55, 1.0])
def test_video_to_video(both, strength):
    """diffusers takes either a video or latents, so its generator draws the noise that we are given."""
    pair, larger = both("t2v"), pixels(9, 50, 70)
    theirs = diffusers.WanVideoToVideoPipeline(**{k: v for k, v in pair.theirs.components.items() if v is not None})
    options = {name: value for name, value in OPTIONS.items() if name != "num_frames"} | {"strength": strength}
    expected = theirs(video=images(larger), prompt=PROMPT, generator=torch.manual_seed(0), **options).frames[0]
    latents = torch.randn((1, tiny.CHANNELS, 3, 4, 8), generator=torch.manual_seed(0)).numpy()
    frames = pair.ours(PROMPT, video=images(larger), latents=latents, progress_bar=False, **options)
    assert_same(frames, np.round(expected * 255).astype(np.uint8))


@pytest.mark.long
@in_fp32_only
@pytest.mark.parametrize("kind", ["vace", "experts"])
def test_a_further_loop_is_diffusers_video_from_the_last_frames(both, kind, monkeypatch):
    """Both loops get the same noise here."""
    pair, latents, long = both(kind), noise(1, tiny.CHANNELS, 3, 4, 8), pixels(13, 32, 64)
    monkeypatch.setattr("mindone_opensora.sampling.sampler.LatentSampler._noise", lambda *_: latents)
    given, shared = ({"video": long}, 5) if kind == "vace" else ({"image": FIRST, "last_image": LAST}, 1)
    frames = pair.ours(PROMPT, loop=2, progress_bar=False, **OPTIONS, **given)
    if kind == "vace":
        mask = np.full((9, 32, 64), 255, np.uint8) * (np.arange(9) >= 5)[:, None, None].astype(np.uint8)
        first = {"video": images(long[:9])}
        second = {"video": images(np.concatenate((frames[4:9], long[9:]))), "mask": images(mask)}
    else:
        first, second = {"image": FIRST}, {"image": Image.fromarray(frames[8]), "last_image": LAST}
    clips = [tiny.frames_of(pair.theirs, PROMPT, latents, **OPTIONS, **own) for own in (first, second)]
    assert_same(frames, np.concatenate((clips[0], clips[1][shared:])))


@in_fp32_only
@pytest.mark.parametrize("kind", ["vace", "flf2v"])
def test_diffusers_reads_the_original_names_that_we_write_and_read(both, kind, tmp_path):
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    pair = both(kind)
    convert(str(pair.folder), tmp_path / "original", layout="original")
    stored, expected = load_file(next(tmp_path.glob("original/*.safetensors"))), pair.theirs.transformer.state_dict()
    if kind == "flf2v":  # which only diffusers' script for whole pipelines renames
        stored["condition_embedder.image_embedder.pos_embed"] = stored.pop("img_emb.emb_pos")
    theirs = convert_wan_transformer_to_diffusers(stored)
    assert theirs.keys() == expected.keys() and all(np.array_equal(theirs[name], expected[name]) for name in theirs)
    ours = named_parameters(load_model(tmp_path / "original"))
    assert all(np.array_equal(ours[name].asnumpy(), expected[name]) for name in expected)


@pytest.mark.long
@in_fp32_only
def test_a_lora_of_the_branch_and_a_plain_one_give_the_same_frames_in_diffusers(both, tmp_path, script):
    pair = both("vace")
    options = (
        "--train_steps 3 --lora_rank 4 --lora_alpha 2 --start_learning_rate 0.05 --image_size 32 64 --num_frames 1"
    )
    options += " --vae_checkpoint None --t5_model_name_or_path None --made_controls grey"
    paths = ("--model_path", pair.folder, "--csv_path", FOOTAGE / "all.csv", "--output_path", tmp_path / "run")
    script("train", f"-c wan/tiny-t2v {options}", *paths)
    convert(str(tmp_path / "run"), tmp_path / "branch")
    branch = load_file(tmp_path / "branch/pytorch_lora_weights.safetensors")
    assert len(branch) == 2 * 2 * 10 and all(name.startswith("transformer.vace_blocks.") for name in branch)
    plain = {name.replace("vace_blocks", "blocks"): torch.from_numpy(values) for name, values in branch.items()}
    diffusers.WanPipeline.save_lora_weights(
        tmp_path / "plain", {k.removeprefix("transformer."): v for k, v in plain.items()}
    )
    without = assert_same_frames(pair, video=VIDEO)
    for name in ("branch", "plain"):
        theirs = tiny.build("vace")
        theirs.load_lora_weights(tmp_path / name, weight_name="pytorch_lora_weights.safetensors")
        adapted = SimpleNamespace(theirs=theirs, ours=partial(pair.ours, lora_path=tmp_path / name, lora_strength=1))
        assert apart(assert_same_frames(adapted, video=VIDEO), without)
