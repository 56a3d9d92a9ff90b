"""Weights as model sites offer them: quantised, all in one file, or in shards without an index."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mindone_opensora import UserError
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.config.encoders import TextConfig, VaeConfig
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.encoders import t5
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.families.cogvideox import encoders as cogvideox
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.v1_2 import OpenSoraV12
from mindone_opensora.families.wan.encoders import PromptEncoder
from mindone_opensora.families.wan.names import original_transformer_name
from mindone_opensora.families.wan.options import WanTrainConfig
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import open_vae
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.hubs.hugging_face import HuggingFace
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import read_as
from tests import wan_layouts
from tests.small_models import write_model
from tests.unit.test_other_trainers import model  # noqa: F401
from tests.unit.test_wan_weights import TINY, UMT5, VAES, assert_holds, sample_config, spiece_model, tensors_for
from tests.weight_samples import arrays_of, assert_same

INPUTS = Path(__file__).parents[1] / "inputs/weights"
Kind = gguf.GGMLQuantizationType
LAYER = "blocks.0.attn1.to_q"


@pytest.mark.parametrize(
    ("source", "expected", "tolerance"),
    [
        ("fp8-comfy-quant.safetensors", "fp8-expected", 0),
        ("model-Q8_0.gguf", "base", 0.0008),
        ("all-in-one.safetensors", "base", 0),
        ("shards", "base", 0),
        ("shards/diffusion_pytorch_model*.safetensors", "base", 0),
        ("shards/diffusion_pytorch_model-00002-of-00002.safetensors", "base", 0),
        ("base.safetensors", "lora-expected", 0),
    ],
)
def test_each_file_converts_to_its_tensors(source, expected, tolerance, tmp_path, script):
    lora = ("--lora_path", INPUTS / "lora-image-layers.safetensors") if expected == "lora-expected" else ()
    target = tmp_path / "out.safetensors"
    printed = script("convert", "--layout original", INPUTS / source, target, "--config", INPUTS / "heads.json", *lora)
    written, expected = load_file(target), load_file(INPUTS / f"{expected}.safetensors")
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(np.float32(written[name]), np.float32(values), rtol=0, atol=tolerance, err_msg=name)
    assert ("10 tensors of image layers" in printed.err) == bool(lora)


def test_image_layers_are_never_left_out_of_a_model_that_has_some(tmp_path):
    base = tensors_for(dataclasses.replace(TINY, in_channels=36, image_dim=32, added_kv_proj_dim=128))
    save_file(base, tmp_path / "base.safetensors")
    save_file({"diffusion_model.blocks.7.cross_attn.k_img.diff_b": np.ones(128)}, tmp_path / "lora.safetensors")
    with pytest.raises(UserError, match=r"k_img\.diff_b is unexpected"):
        open_model(tmp_path / "base.safetensors", tmp_path / "lora.safetensors")


def quantised(path, weight, mark=None, header=None, **beside):
    tensors = tensors_for(TINY) | {f"{LAYER}.weight": weight} | {f"{LAYER}.{n}": t for n, t in beside.items()}
    if mark:
        tensors[f"{LAYER}.comfy_quant"] = np.frombuffer(json.dumps(mark).encode(), np.uint8)
    tensors = {f"model.diffusion_model.{name}": values for name, values in tensors.items()}
    metadata = {"_quantization_metadata": json.dumps({"layers": {LAYER: header}})} if header else None
    write_tensors(path, {name: (t.shape, t.dtype) for name, t in tensors.items()}, tensors.get, metadata)
    return path


WHOLE = np.random.default_rng(0).integers(-7, 8, (128, 128)).astype(np.float32)
E4M3, E5M2 = (WHOLE.astype(kind) for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
HALF, BY_ROW = np.array(0.5, np.float32), np.arange(128, dtype=np.float32)[:, None]


@pytest.mark.parametrize(
    ("weight", "scale", "marks"),
    [
        (E5M2, HALF, {"mark": {"format": "float8_e5m2", "full_precision_matrix_mult": True}}),
        (E4M3.view(np.uint8), HALF, {"mark": {"format": "float8_e4m3fn"}}),
        (E5M2.view(np.uint8), HALF, {"header": {"format": "float8_e5m2"}}),
        (np.int8(WHOLE), BY_ROW, {"mark": {"format": "int8_tensorwise", "convrot": False}}),
        (np.int8(WHOLE), BY_ROW, {}),
    ],
)
def test_marked_layers_are_widened_and_scaled(weight, scale, marks, tmp_path):
    weights = open_weights(quantised(tmp_path / "a.safetensors", weight, weight_scale=scale, input_scale=HALF, **marks))
    assert_same(arrays_of(weights), tensors_for(TINY) | {f"{LAYER}.weight": WHOLE * scale})


@pytest.mark.parametrize(
    ("weight", "more", "message"),
    [
        (np.uint8(WHOLE > 0), {"mark": {"format": "nvfp4"}, "weight_scale_2": HALF}, "format 'nvfp4'"),
        (E4M3, {"header": {"format": "mxfp8"}, "weight_scale": np.uint8(BY_ROW)}, "format 'mxfp8'"),
        (np.int8(WHOLE), {"header": {"format": "int8_tensorwise", "convrot": True}, "weight_scale": HALF}, "convrot"),
        (np.int8(WHOLE), {"mark": {"format": "int8_tensorwise", "params": {"convrot": True}}}, "convrot"),
        (np.int8(WHOLE), {}, "int8 and no scale"),
        (np.uint8(WHOLE > 0), {"weight_scale": HALF}, "an unnamed format"),
        (np.uint8(WHOLE > 0), {"weight.quant_state.bitsandbytes__nf4": HALF}, "bitsandbytes"),
        (E4M3, {"weight_scale_inv": HALF}, "fp8 in blocks"),
        (E4M3, {"mark": [1]}, "marks of ComfyUI's quantisation .* are damaged"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(weight, more, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_weights(quantised(tmp_path / "a.safetensors", weight, **more))


def save_gguf(path, tensors, describe=lambda writer: None):
    """A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, "any")
    describe(writer)
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_of_gguf_is_read_in_its_original_shape(kind, tmp_path):
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(0, 60, (6, 256 // size * block_bytes), np.uint8)  # finite scales
    shape = [3, 8, 1, 8, 8]
    path = save_gguf(
        tmp_path / "a.gguf", {"w": (stored, kind)}, lambda w: w.add_array("comfy.gguf.orig_shape.w", shape)
    )
    weights, expected = open_weights(path), gguf.dequantize(stored, kind).reshape(shape)
    assert np.array_equal(weights.read("w").astype(np.float32), expected) and expected.any()
    assert np.array_equal(read_as(weights, "w", np.float64), expected)


def test_a_large_gguf_tensor_is_read_in_pieces(tmp_path):
    stored = gguf.quantize(np.random.default_rng(0).standard_normal((11000, 96), np.float32), Kind.Q4_0)
    weights = open_weights(save_gguf(tmp_path / "a.gguf", {"w": (stored, Kind.Q4_0)}))
    assert np.array_equal(weights.read("w"), gguf.dequantize(stored, Kind.Q4_0))


def test_every_familys_denoiser_opens_as_gguf(model, tmp_path):  # noqa: F811
    assert_same(arrays_of(open_weights(save_gguf(tmp_path / "a.gguf", model.tensors))), model.tensors)


def original_transformer():
    return {original_transformer_name(name): values for name, values in tensors_for(TINY).items()}


def test_axes_that_ggml_drops_or_joins_come_back(tmp_path):
    tensors = {name: t[0] if "modulation" in name else t for name, t in original_transformer().items()}
    tensors["patch_embedding.weight"] = tensors["patch_embedding.weight"].reshape(-1, 1, 2, 2)
    assert_holds(save_gguf(tmp_path / "a.gguf", tensors), TINY)
    del tensors["patch_embedding.weight"]
    with pytest.raises(UserError, match="fix_5d_tensors"):
        open_weights(save_gguf(tmp_path / "a.gguf", tensors))


@pytest.mark.parametrize("length", [6, 30, 500, 5000, -40])
def test_a_gguf_file_that_is_cut_short_is_refused(length, tmp_path):
    (tmp_path / "a.gguf").write_bytes((INPUTS / "model-Q8_0.gguf").read_bytes()[:length])
    with pytest.raises(UserError, match=r"GGUF file .* is truncated"):
        open_weights(tmp_path / "a.gguf")


@pytest.mark.parametrize("architecture", [UMT5, t5.T5Config(**dataclasses.asdict(UMT5))], ids=["umt5", "t5"])
def test_a_text_encoder_of_llama_cpp_brings_its_vocabulary(architecture, tmp_path, script):
    original = ModelProto.FromString(spiece_model(tmp_path / "pieces"))

    def describe(writer):
        writer.add_tokenizer_model("t5")
        writer.add_token_list([*(each.piece for each in original.pieces), "[PAD16]"])
        writer.add_token_scores([*(each.score for each in original.pieces), -10000.0])
        writer.add_token_types([*(each.type for each in original.pieces), gguf.TokenType.UNUSED])
        writer.add_precompiled_charsmap(original.normalizer_spec.precompiled_charsmap)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    tensors = {names.get_name(name, [".weight"]): values for name, values in tensors_for(architecture).items()}
    config = TextConfig(t5_model_name_or_path=str(save_gguf(tmp_path / "t5.gguf", tensors, describe)))
    encoder = PromptEncoder(config, 512, Folder(None)) if architecture is UMT5 else TextEncoder(config, 512)
    assert_holds(encoder.weights, architecture)
    script("convert", "", tmp_path / "t5.gguf", tmp_path / "folder")
    text = "一只猫  ａ cat, z"
    expected, exported = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / name)).encode(text)
        for name in ("pieces", "folder/spiece.model")
    )
    assert encoder.vocabulary(text)[: len(expected)] == expected == exported


@pytest.fixture(scope="module")
def all_in_one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all-in-one")
    parts = {
        "model.diffusion_model.": original_transformer(),
        "vae.": wan_layouts.original_vae(tensors_for(VAES[0]), 2, False),
        "text_encoders.umt5xxl.transformer.": tensors_for(UMT5),
        "text_encoders.umt5xxl.": {"logit_scale": HALF},
        "text_encoders.": {"spiece_model": np.frombuffer(spiece_model(folder / "pieces"), np.uint8)},
    }
    save_file({p + name: t for p, part in parts.items() for name, t in part.items()}, folder / "all.safetensors")
    return folder / "all.safetensors"


def assert_has_its_encoders(opened):
    assert_holds(opened.vae.weights, VAES[0])
    assert_holds(opened.text.weights, UMT5)
    assert len(opened.text.vocabulary("a cat")) == 7


@pytest.mark.parametrize("options", [(), ("vae_checkpoint", "t5_model_name_or_path")])
def test_an_all_in_one_checkpoint_is_all_that_sample_needs(all_in_one, options):
    generator = open_generator(sample_config(ckpt_path=all_in_one, **dict.fromkeys(options, all_in_one)))
    assert_holds(generator.weights, TINY)
    assert_has_its_encoders(generator.model)


@pytest.mark.parametrize(
    "options", [["model_path"], ["pretrained_model_path", "vae_checkpoint", "t5_model_name_or_path"]]
)
def test_training_takes_each_part_of_an_all_in_one_checkpoint(all_in_one, options):
    settings = {"vae_checkpoint": None, "t5_model_name_or_path": None} | dict.fromkeys(options, str(all_in_one))
    objective = open_objective(resolve(WanTrainConfig, [*read_layers("wan/tiny-t2v"), Layer("The test", settings)]))
    assert_holds(objective.start.weights, TINY)
    assert_has_its_encoders(objective.model)


def test_the_vae_tools_take_its_vae_and_a_part_that_it_lacks_is_named(all_in_one):
    assert_holds(open_vae(VaeConfig(vae_checkpoint=str(all_in_one)), None).weights, VAES[0])
    with pytest.raises(UserError, match="and no image encoder"):
        open_weights(all_in_one, part="image encoder")


def test_open_sora_takes_its_encoders_from_an_all_in_one_checkpoint(tmp_path):
    weights = open_weights(write_model(stdit3.PRESETS, tmp_path))
    parts = {f"model.diffusion_model.{name}": values for name, values in arrays_of(weights).items()}
    save_file(parts | {"vae.w": HALF}, path := tmp_path / "all.safetensors")
    architecture = loading.architecture_of(weights, stdit3.STDiT3Config)
    completed = Defaults(OpenSoraV12, architecture, Layer("It", {"model_path": str(path)})).under(sample_config())
    assert completed.vae.vae_checkpoint == completed.text.t5_model_name_or_path == str(path)
    assert_same(arrays_of(open_weights(path)), arrays_of(weights))


def test_a_single_t5_file_takes_the_tokenizer_of_cogvideoxs_pipeline(tmp_path):
    save_file(tensors_for(t5.T5Config(**dataclasses.asdict(UMT5))), tmp_path / "t5xxl_fp16.safetensors")
    pipeline = INPUTS.parent / "pipeline"
    parts = cogvideox.PipelineConfig(
        model_path=str(pipeline), t5_model_name_or_path=f"{tmp_path}/t5xxl_fp16.safetensors"
    )
    assert cogvideox.PromptEncoder(parts, 8).vocabulary_file == pipeline / "tokenizer/tokenizer.json"


def test_one_shards_hub_name_fetches_them_all(monkeypatch):
    fetched = []
    monkeypatch.setattr(HuggingFace, "fetch", lambda _, name: fetched.append(name) or INPUTS / name)
    weights = open_weights("hf://makers/model/shards/diffusion_pytorch_model-00002-of-00002.safetensors")
    assert sorted(fetched) == [f"shards/{path.name}" for path in sorted((INPUTS / "shards").iterdir())]
    assert len(weights.shapes) == 42


def test_shards_keep_their_config_and_are_found_from_any_folder(model, tmp_path, monkeypatch):  # noqa: F811
    """They are links, as in the hub's cache."""
    (tmp_path / "model").mkdir()
    shutil.copy(model.folder / "config.json", tmp_path / "model")
    for number in (1, 2, 3):
        save_file(dict(list(model.tensors.items())[number - 1 :: 3]), tmp_path / f"blob{number}")
        (tmp_path / f"model/model-0000{number}-of-00003.safetensors").symlink_to(tmp_path / f"blob{number}")
    monkeypatch.chdir(tmp_path)
    sources = [absolute_source(f"model/{name}") for name in ("", "*.safetensors", "model-00002-of-00003.safetensors")]
    monkeypatch.chdir(model.folder)
    for source in sources:
        weights = open_model(source)
        assert_same(arrays_of(weights), model.tensors)
        assert weights.config == model.config
        loading.completed(weights, loading.described_network(model.config["architectures"][0], weights.config))
    (tmp_path / "model/model-00001-of-00003.safetensors").unlink()
    for source in sources:
        with pytest.raises(UserError, match=re.escape("1 of a model's 3 shards: model-00001-of-00003.safetensors")):
            open_model(source)


def test_shards_of_two_models_are_never_mixed(tmp_path):
    for name in ("high-1-of-2", "high-2-of-2", "low-1-of-2", "low-2-of-2"):
        save_file({"w": HALF}, tmp_path / f"{name}.safetensors")
    for source in (tmp_path, tmp_path / "*.safetensors"):
        with pytest.raises(UserError, match=r"high-1-of-2\.safetensors, low-1-of-2\.safetensors\.$"):
            open_weights(source)
    with pytest.raises(UserError, match="both hold w"):
        open_weights(tmp_path / "low*")
