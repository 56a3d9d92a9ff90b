"""Wan's networks in every layout, and LoRAs in every form. Nothing here computes."""

import dataclasses
import json
import math
import shutil

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file

from mindone_opensora import UserError
from mindone_opensora.backend import kernels
from mindone_opensora.base.files import write_json
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.commands.convert import convert
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.encoders import t5
from mindone_opensora.families.wan import clip, releases, vae
from mindone_opensora.families.wan.encoders import PromptEncoder
from mindone_opensora.families.wan.model import Wan
from mindone_opensora.families.wan.names import original_transformer_name
from mindone_opensora.families.wan.options import WanTrainConfig
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.families.wan.transformer import WanConfig
from mindone_opensora.families.wan.vace_transformer import VaceConfig
from mindone_opensora.layers.lora import attach
from mindone_opensora.modeling import loading
from mindone_opensora.sampling.experts import open_experts, with_loras
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.hubs.client import HubClient
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.sources import open_weights
from tests import wan_layouts
from tests.reference.weights import make_weight

TINY = WanConfig((1, 2, 2), 1, 128, 16, 16, text_dim=8, freq_dim=8, ffn_dim=12, num_layers=2)
WITH_CLIP = dataclasses.replace(TINY, in_channels=36, image_dim=32, added_kv_proj_dim=128)
UMT5 = t5.UMT5Config(64, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
CLIP = clip.ClipConfig(32, 48, 2, 16, image_size=16, patch_size=8, projection_dim=6)
SMALL = {"base_dim": 4, "decoder_base_dim": 4}
VAES = [
    dataclasses.replace(vae.PRESETS["full"], **SMALL),
    dataclasses.replace(vae.PRESETS["2.2"], **SMALL | {"decoder_base_dim": 6}),
]


def shapes_of(architecture):
    return loading.network_shapes(loading.build_network(architecture, kernels.PORTABLE))


def tensors_for(architecture, seed=0):
    return {name: make_weight(name, shape, seed) for name, shape in shapes_of(architecture).items()}


def save_folder(architecture, folder, seed=0, **config):
    tensors = tensors_for(architecture, seed)
    weights = dataclasses.replace(loading.new_weights(architecture, 0), read=tensors.get)
    write_folder(weights, loading.describe_architecture(architecture) | config, folder)
    return folder


def assert_holds(source, architecture, seed=0):
    weights, expected = open_weights(source) if not hasattr(source, "read") else source, tensors_for(architecture, seed)
    assert loading.architecture_of(weights, type(architecture)) == architecture
    assert weights.shapes.keys() == expected.keys()
    assert all(np.array_equal(weights.read(name), values) for name, values in expected.items())


@pytest.mark.parametrize(
    ("architecture", "values", "tensors"),
    [
        ("2.1-t2v-1.3b", 1_418_996_800, 825),
        ("2.1-t2v-14b", 14_288_491_584, 1095),
        ("2.1-i2v-14b-480p", 16_394_878_784, 1303),
        ("2.2-ti2v-5b", 4_999_787_712, 825),
        ("2.2-t2v-a14b", 14_288_491_584, 1095),
        ("2.2-i2v-a14b", 14_288_901_184, 1095),
        ("2.1-flf2v-14b-720p", 16_394_878_784 + 514 * 1280, 1304),
        ("2.1-vace-1.3b", 2_153_972_032, 1264),
        ("2.1-vace-14b", 17_337_592_896, 1331),
        ("2.2-vace-fun-a14b", 17_337_592_896, 1331),
        (vae.PRESETS["full"], 126_892_531, 194),
        (vae.PRESETS["2.2"], 704_688_668, 196),
        (t5.UMT5Config(), 5_680_910_336, 242),
        (clip.PRESETS["full"], 632_076_800, 520),
    ],
    ids=lambda value: getattr(value, "kind", str(value)),
)
def test_the_full_size_networks_have_the_released_counts(architecture, values, tensors):
    if isinstance(architecture, str):
        form = VaceConfig if "vace" in architecture else WanConfig
        architecture = loading.parse_architecture(form, releases.RELEASES[architecture].transformer, "It")
    shapes = shapes_of(architecture)
    assert (sum(map(math.prod, shapes.values())), len(shapes)) == (values, tensors)


def test_a_lora_covers_ten_layers_of_each_block():
    architecture = loading.parse_architecture(WanConfig, releases.RELEASES["2.1-t2v-1.3b"].transformer, "It")
    adapters = attach(
        loading.build_network(architecture, kernels.PORTABLE), dict.fromkeys(Wan.lora_targets, 32), 32, kernels.PORTABLE
    )
    assert sum(map(math.prod, loading.network_shapes(adapters).values())) == 43_745_280


def test_a_single_file_of_vace_tells_its_form_if_it_has_a_released_depth(tmp_path):
    def opened(depth, layers):
        architecture = VaceConfig(**dataclasses.asdict(TINY) | {"num_layers": depth}, vace_layers=layers)
        named = {original_transformer_name(name): shape for name, shape in shapes_of(architecture).items()}
        tensors = {f"model.diffusion_model.{name}": np.zeros(shape, np.float16) for name, shape in named.items()}
        save_file(tensors, tmp_path / "a.sft")
        return identify(open_weights(tmp_path / "a.sft"))

    kind, config = opened(40, tuple(range(0, 40, 5)))
    assert (kind, config["vace_layers"]) == ("WanVACETransformer3DModel", [0, 5, 10, 15, 20, 25, 30, 35])
    with pytest.raises(UserError, match="do not tell vace_layers"):
        opened(3, (0, 2))


@pytest.mark.parametrize("architecture", [TINY, WITH_CLIP])
def test_the_transformer_goes_to_the_original_layout_and_back(architecture, tmp_path, script):
    source = save_folder(architecture, tmp_path / "diffusers")
    script("convert", "--layout original", source, tmp_path / "original")
    written = load_file(tmp_path / "original/diffusion_pytorch_model.safetensors")
    assert {
        "head.modulation",
        "blocks.1.norm3.bias",
        "blocks.0.cross_attn.o.weight",
        "blocks.0.ffn.2.bias",
    } < written.keys()
    assert (
        ("img_emb.proj.4.weight" in written)
        == ("blocks.0.cross_attn.norm_k_img.weight" in written)
        == (architecture is WITH_CLIP)
    )
    config = json.loads((tmp_path / "original/config.json").read_text())
    assert (config["dim"], config["in_dim"], config["num_heads"]) == (128, architecture.in_channels, 1)
    save_file(
        {f"model.diffusion_model.{name}": values for name, values in written.items()}, tmp_path / "comfy.safetensors"
    )
    script("convert", "", tmp_path / "comfy.safetensors", tmp_path / "again")
    for stored in ("original", "comfy.safetensors", "again"):
        assert_holds(tmp_path / stored, architecture)


@pytest.mark.parametrize("architecture", VAES)
def test_both_vaes_are_read_from_the_original_file_and_from_ours(architecture, tmp_path, script):
    original = wan_layouts.original_vae(tensors_for(architecture), 2, architecture.is_residual)
    assert (
        "decoder.upsamples.0.upsamples.3.time_conv.bias"
        if architecture.is_residual
        else "decoder.upsamples.14.residual.0.gamma"
    ) in original
    save_file(original, tmp_path / "vae.safetensors")
    for target in ("folder", "vae.ckpt", "vae.pth"):
        script("convert", "", tmp_path / "vae.safetensors", tmp_path / target)
        assert_holds(tmp_path / target, architecture)


def test_the_encoders_are_read_from_the_original_files(tmp_path):
    save_file(wan_layouts.original_umt5(tensors_for(UMT5)), tmp_path / "t5.safetensors")
    assert_holds(tmp_path / "t5.safetensors", UMT5)
    save_file(wan_layouts.original_clip(tensors_for(CLIP)), tmp_path / "clip.safetensors")
    assert_holds(tmp_path / "clip.safetensors", CLIP)


def spiece_model(path):
    with path.open("wb") as file:
        options = {"vocab_size": 16, "model_type": "char", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["一只猫在跑, a cat runs"]), model_writer=file, minloglevel=2, **options
        )
    return path.read_bytes()


def test_comfyuis_umt5_brings_its_own_vocabulary(tmp_path):
    (tmp_path / "own").mkdir()
    stored = np.frombuffer(spiece_model(tmp_path / "own/model"), np.uint8)
    save_file(tensors_for(UMT5) | {"spiece_model": stored}, tmp_path / "umt5.safetensors")
    assert_holds(tmp_path / "umt5.safetensors", UMT5)
    encoder = PromptEncoder(TextConfig(t5_model_name_or_path=str(tmp_path / "umt5.safetensors")), 512, Folder(None))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "own/model"))
    assert encoder.tokens(["一只猫，  a cat"])[0].tolist() == [[*pieces.encode("一只猫, a cat"), 1]]


def save_any(tensors, path):
    write_tensors(path, {name: (t.shape, t.dtype) for name, t in tensors.items()}, tensors.get)
    return path


@pytest.mark.parametrize("ending", [None, "scale_weight", "weight_scale"])
def test_fp8_is_widened_and_scaled(tmp_path, ending):
    tensors, layer = tensors_for(TINY), "blocks.1.attn1.to_q"
    narrow = (tensors[f"{layer}.weight"] * 64).astype(ml_dtypes.float8_e4m3fn)
    tensors[f"{layer}.weight"] = narrow
    if ending:
        tensors |= {
            f"{layer}.{ending}": np.float32([1 / 64]),
            f"{layer}.scale_input": np.float32(2),
            "scaled_fp8": narrow[0, :2],
        }
    weights = open_weights(save_any(tensors, tmp_path / "fp8.safetensors"))
    assert weights.shapes == shapes_of(TINY)
    assert np.array_equal(
        weights.read(f"{layer}.weight").astype(np.float32), narrow.astype(np.float32) / (64 if ending else 1)
    )
    with pytest.raises(UserError, match=rf"{layer}\.scale_weight is neither one scale"):
        open_weights(
            save_any(tensors | {f"{layer}.scale_weight": np.ones((4, 4), np.float32)}, tmp_path / "b.safetensors")
        )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_folder(TINY, tmp_path_factory.mktemp("base"))


Q, FFN = "blocks.0.attn1.to_q", "blocks.1.ffn.net.2"
PAIRS = {
    Q: (make_weight("a", (4, 128)), make_weight("b", (128, 4))),
    FFN: (make_weight("c", (2, 12)), make_weight("d", (128, 2))),
}
ORIGINAL = {Q: "blocks.0.self_attn.q", FFN: "blocks.1.ffn.2"}
FORMS = {  # the key of a matrix, the words for the two, and whether the file has alphas
    "diffusers": (lambda own: f"transformer.{own}.{{}}.weight", ("lora_A", "lora_B"), False),
    "musubi": (lambda own: f"lora_unet_{ORIGINAL[own].replace('.', '_')}.{{}}.weight", ("lora_down", "lora_up"), True),
    "wan-fun": (
        lambda own: f"lora_unet__{ORIGINAL[own].replace('.', '_')}.{{}}.weight",
        ("lora_down", "lora_up"),
        True,
    ),
    "diffusion-pipe": (lambda own: f"diffusion_model.{ORIGINAL[own]}.{{}}.weight", ("lora_A", "lora_B"), False),
    "diffsynth": (lambda own: f"{ORIGINAL[own]}.{{}}.default.weight", ("lora_A", "lora_B"), False),
    "comfyui": (lambda own: f"diffusion_model.{ORIGINAL[own]}.{{}}.weight", ("lora_down", "lora_up"), True),
}
ALPHAS = {Q: 1.0, FFN: 3.0}


def lora_in(form):
    key, words, has_alphas = FORMS[form]
    tensors = {
        key(own).format(word): matrix for own, pair in PAIRS.items() for word, matrix in zip(words, pair, strict=True)
    }
    alphas = {key(own).replace("{}.weight", "alpha"): np.array(alpha, np.float32) for own, alpha in ALPHAS.items()}
    return tensors | (alphas if has_alphas else {})


def changes(base, lora, strength=0.5):
    plain, merged = open_weights(base), open_model(base, lora, strength)
    return {name: gap for name in plain.shapes if (gap := merged.read(name) - plain.read(name)).any()}


def assert_changes(found, expected):
    assert found.keys() == expected.keys()
    for name, gap in found.items():
        np.testing.assert_allclose(gap, np.reshape(expected[name], gap.shape), atol=1e-6, err_msg=name)


def low_rank_changes(alphas):
    return {
        f"{own}.weight": 0.5 * alphas.get(own, len(down)) / len(down) * up @ down for own, (down, up) in PAIRS.items()
    }


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_lora_merges_with_each_layers_rank_and_alpha(base, tmp_path, form):
    save_file(lora_in(form), tmp_path / "lora.safetensors")
    assert_changes(changes(base, tmp_path / "lora.safetensors"), low_rank_changes(ALPHAS if FORMS[form][2] else {}))


def test_alphas_may_stand_in_the_header_or_beside_pefts_file(base, tmp_path):
    header = {
        "transformer.lora_alpha": 1,
        "transformer.alpha_pattern": {"ffn.net.2": 3},
        "transformer.rank_pattern": {FFN: 2},
    }
    save_file(lora_in("diffusers"), tmp_path / "lora.safetensors", {"lora_adapter_metadata": json.dumps(header)})
    assert_changes(changes(base, tmp_path / "lora.safetensors"), low_rank_changes(ALPHAS))
    write_json(tmp_path / "epoch/adapter_config.json", {"lora_alpha": 8})
    save_file(lora_in("diffusion-pipe"), tmp_path / "epoch/adapter_model.safetensors")
    assert_changes(changes(base, tmp_path / "epoch"), low_rank_changes({Q: 8, FFN: 8}))


def test_plain_differences_count_by_the_strength_alone(base, tmp_path):
    targets = {
        "blocks.0.self_attn.q.diff_b": f"{Q}.bias",
        "blocks.0.norm3.diff": "blocks.0.norm2.weight",
        "blocks.1.cross_attn.norm_k.diff": "blocks.1.attn2.norm_k.weight",
        "blocks.1.diff_m": "blocks.1.scale_shift_table",
        "patch_embedding.diff": "patch_embedding.weight",
        "head.head.diff_b": "proj_out.bias",
        "head.modulation.diff": "scale_shift_table",
        "time_projection.1.diff_b": "condition_embedder.time_proj.bias",
    }
    gaps = {key: make_weight(key, shapes_of(TINY)[name]) for key, name in targets.items()}
    save_file(
        lora_in("comfyui") | {f"diffusion_model.{key}": gap for key, gap in gaps.items()}, tmp_path / "a.safetensors"
    )
    expected = low_rank_changes(ALPHAS) | {targets[key]: 0.5 * gap for key, gap in gaps.items()}
    assert_changes(changes(base, tmp_path / "a.safetensors"), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("lora_unet_blocks_0_cross_attn_k_img.lora_down.weight", "cross_attn_k_img.lora_down.weight is unexpected"),
        ("lora_unet_blocks_2_self_attn_q.alpha", "blocks_2_self_attn_q.alpha is unexpected"),
        ("lora_unet_blocks_0_self_attn_q.dora_scale", "dora_scale is unexpected"),
        ("lora_unet_blocks_0_self_attn_k.lora_up.weight", "to_k.lora_A.weight is missing"),
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", "are the same tensor"),
        ("diffusion_model.blocks.0.self_attn.q.diff_b", r"does not fit .* in blocks\.0\.attn1\.to_q\.bias"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(base, tmp_path, extra, message):
    save_file(lora_in("musubi") | {extra: np.ones((4, 128), np.float32)}, tmp_path / "lora.safetensors")
    with pytest.raises(UserError, match=message):
        open_model(base, tmp_path / "lora.safetensors")


def save_lora_run(folder, base, **remembered):
    down, up = PAIRS[Q]
    config = {"architectures": ["LoRA"], "lora_alpha": 2, "base_model": str(base), "sampling_defaults": remembered}
    write_json(folder / "config.json", config)
    save_file({f"{Q}.lora_A.weight": down, f"{Q}.lora_B.weight": up}, folder / "model.safetensors")
    return folder


def test_a_lora_is_written_for_diffusers_and_for_comfyui(base, tmp_path, script):
    run, (down, up) = save_lora_run(tmp_path / "run", base), PAIRS[Q]
    script("convert", "", run, tmp_path / "diffusers")
    script("convert", "--layout comfyui", tmp_path / "diffusers", tmp_path / "comfy.safetensors")
    written, name = load_file(tmp_path / "comfy.safetensors"), "diffusion_model.blocks.0.self_attn.q"
    assert written.keys() == {f"{name}.lora_A.weight", f"{name}.lora_B.weight"}
    np.testing.assert_allclose(
        written[f"{name}.lora_B.weight"] @ written[f"{name}.lora_A.weight"], up @ down / 2, atol=1e-6
    )
    for lora in (run, tmp_path / "diffusers", tmp_path / "comfy.safetensors"):
        assert_changes(changes(base, lora, 1), {f"{Q}.weight": up @ down / 2})
        assert np.array_equal(open_model(lora).read(f"{Q}.weight"), open_model(base, lora).read(f"{Q}.weight"))


@pytest.fixture(scope="module")
def two_experts(tmp_path_factory):
    """The original layout of an A14B."""
    folder = tmp_path_factory.mktemp("A14B")
    for seed, name in enumerate(("high_noise_model", "low_noise_model")):
        convert(str(save_folder(TINY, tmp_path_factory.mktemp("expert"), seed)), folder / name, layout="original")
    save_file(wan_layouts.original_vae(tensors_for(VAES[0]), 2, False), folder / "Wan2.1_VAE.pth")
    save_file(wan_layouts.original_umt5(tensors_for(UMT5)), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    (folder / "google/umt5-xxl").mkdir(parents=True)
    spiece_model(folder / "google/umt5-xxl/spiece.model")
    return folder


def sample_config(**options):
    return resolve(SampleConfig, [Layer("The test", {name: str(value) for name, value in options.items()})])


def test_the_original_layout_is_a_whole_pipeline(two_experts):
    generator = open_generator(sample_config(ckpt_path=two_experts))
    for seed, expert in enumerate(generator.experts):
        assert_holds(expert, TINY, seed)
    assert_holds(generator.model.vae.weights, VAES[0])
    assert_holds(generator.model.text.weights, UMT5)
    assert generator.model.text.vocabulary_file == two_experts / "google/umt5-xxl/spiece.model"
    assert generator.defaults.under(sample_config()).sampling.boundary_ratio == 0.875


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lora_path": "plain"}, [1, 0]),
        ({"lora_path": "low", "lora_strength": 2}, [0, 2]),
        ({"lora_path": "high", "lora_path_2": "plain", "lora_strength": 3}, [3, 3]),
        ({"lora_path_2": "low", "lora_strength_2": 2}, [0, 2]),
        ({"ckpt_path": "low"}, [0, 1]),
        ({"ckpt_path": "high", "lora_path_2": "low"}, [1, 1]),
        ({"lora_path": "low", "lora_path_2": "plain"}, "both for the low-noise expert"),
        ({"lora_strength_2": 2}, "there is no lora_path_2"),
    ],
)
def test_each_lora_goes_into_its_expert(two_experts, tmp_path, options, expected):
    save_lora_run(tmp_path / "plain", two_experts / "high_noise_model")
    for side in ("high", "low"):
        save_lora_run(tmp_path / side, two_experts / f"{side}_noise_model", expert=side, model_path=str(two_experts))
    paths = {name: tmp_path / value for name, value in options.items() if isinstance(value, str)}
    settings = sample_config(**{"ckpt_path": two_experts} | options | paths).sampling
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            with_loras(open_experts(settings), settings)
        return
    for seed, (expert, strength) in enumerate(
        zip(with_loras(open_experts(settings), settings).merged(), expected, strict=True)
    ):
        gap = expert.read(f"{Q}.weight") - tensors_for(TINY, seed)[f"{Q}.weight"]
        np.testing.assert_allclose(gap, strength * PAIRS[Q][1] @ PAIRS[Q][0] / 2, atol=1e-6)


def test_a_high_noise_expert_does_not_run_alone(tmp_path):
    alone = save_folder(TINY, tmp_path, sampling_defaults={"expert": "high"})
    with pytest.raises(UserError, match="cannot finish a video"):
        open_experts(sample_config(ckpt_path=alone).sampling)


def test_heads_and_statistics_are_never_guessed(tmp_path):
    save_file(tensors_for(dataclasses.replace(TINY, attention_head_dim=18)), tmp_path / "a.safetensors")
    save_file(tensors_for(vae.PRESETS["tiny"]), tmp_path / "b.safetensors")
    for name, field in (("a", "num_attention_heads"), ("b", "latents_mean")):
        with pytest.raises(UserError, match=f"do not tell {field}"):
            identify(open_weights(tmp_path / f"{name}.safetensors"))


@pytest.mark.parametrize("present", ["transformer", "transformer_2"])
def test_one_downloaded_expert_can_be_trained_but_is_never_sampled_as_the_whole(tmp_path, present):
    save_folder(TINY, tmp_path / present)
    write_json(tmp_path / "model_index.json", {"transformer_2": ["diffusers", TINY.kind], "boundary_ratio": 0.8})
    options = {"model_path": str(tmp_path), "expert": "high" if present == "transformer" else "low"}
    objective = open_objective(resolve(WanTrainConfig, [*read_layers("wan/tiny-t2v"), Layer("The test", options)]))
    assert_holds(objective.start.weights, TINY)
    assert objective.model.training_times((1, 32, 32)).at(options["expert"] == "low") == pytest.approx(800)
    with pytest.raises(UserError, match="do not exist"):
        open_experts(sample_config(ckpt_path=tmp_path).sampling)


@pytest.mark.parametrize(("options", "size"), [({}, None), ({"enable_tiling": True}, 256), ({"vae_tile_size": 64}, 64)])
def test_tiles_are_off_unless_they_are_asked_for(two_experts, options, size):
    assert open_generator(sample_config(ckpt_path=two_experts, **options)).model.vae.tile_size == size


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_a_hub_name_fetches_one_expert_for_training_and_both_for_sampling(two_experts, tmp_path, monkeypatch, layout):
    remote, fetched = two_experts, []
    if layout == "diffusers":
        remote = tmp_path / "remote"
        for name, architecture, seed in (
            ("transformer", TINY, 0),
            ("transformer_2", TINY, 1),
            ("vae", VAES[0], 0),
            ("text_encoder", UMT5, 0),
        ):
            save_folder(architecture, remote / name, seed)
        write_json(remote / "model_index.json", {"transformer_2": ["diffusers", TINY.kind]})
        (remote / "tokenizer").mkdir()
        spiece_model(remote / "tokenizer/spiece.model")

    def download(repository, name, **options):
        if repository != "makers/wan" or not (remote / name).is_file():
            raise huggingface_hub.utils.EntryNotFoundError(name)
        fetched.append(name)
        (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, tmp_path / "snapshot" / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")  # which leaves the whole download to that function
    monkeypatch.setattr(HubClient, "why_offline", lambda *_, **__: "")
    options = {"model_path": "makers/wan", "expert": "low", "vae_checkpoint": None, "t5_model_name_or_path": None}
    objective = open_objective(resolve(WanTrainConfig, [*read_layers("wan/tiny-t2v"), Layer("The test", options)]))
    assert_holds(objective.start.weights, TINY, 1)
    assert len({name for name in fetched if name.endswith(".safetensors")}) == 1
    generator = open_generator(sample_config(ckpt_path="makers/wan"))
    for seed, expert in enumerate(generator.experts):
        assert_holds(expert, TINY, seed)
    assert len(generator.experts) == 2 and generator.model.text.tokens(["a cat"])[0][0, -1] == 1
