import json
import logging
import shutil

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, write_json
from mindone_opensora.commands.convert import convert, convert_spatial_half
from mindone_opensora.modeling import loading
from mindone_opensora.weights import export, run
from mindone_opensora.weights.containers.ckpt import read_ckpt
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.sources import open_weights
from tests import weight_samples as samples
from tests.weight_samples import CHECKPOINTS, arrays_of, assert_same, case_config, formula_arrays, manifest, save

SOURCE = str(CHECKPOINTS / "hf_folder")
TINY = manifest("stdit3_checkpoint")
VAE = case_config("vae/pipeline_17f")
MODELS = {
    "stdit3": (manifest("stdit3_variant"), case_config("stdit3/variant_config")),
    "stdit2": (manifest("stdit2_tiny"), {"qk_norm_legacy": False}),
    "pipeline": (manifest("vae_pipeline_tiny"), VAE),
    "vae_2d": (samples.spatial_vae_shapes(), VAE["vae_2d"]),
    "t5": (samples.t5_shapes(), {"relative_attention_max_distance": 64}),
}


def saved_model(folder, model):
    shapes, config = MODELS[model]
    return str(save(folder / "model.safetensors", formula_arrays(shapes), config).parent)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("model", MODELS)
def test_a_trip_through_every_format_keeps_the_tensors_and_the_config(tmp_path, model):
    source = saved_model(tmp_path / "source", model)
    original = open_weights(source)
    for name in ("a.ckpt", "b.pth", "c.safetensors", "folder"):
        convert(source, tmp_path / name)
        source = str(tmp_path / name)
        assert_same(arrays_of(open_weights(source)), arrays_of(original))
        assert identify(open_weights(source))[1].items() >= identify(original)[1].items()
    weights_name = "diffusion_pytorch_model.safetensors" if model == "vae_2d" else "model.safetensors"
    assert {path.name for path in (tmp_path / "folder").iterdir()} == {"config.json", weights_name}


def test_bf16_is_rounded_as_pytorch_rounds_and_survives_every_format(tmp_path):
    source, dtype = SOURCE, "bf16"
    for name in ("folder", "a.ckpt", "b.pth"):
        convert(source, tmp_path / name, dtype=dtype)
        source, dtype = str(tmp_path / name), None
        assert_same(arrays_of(open_weights(source)), arrays_of(open_weights(CHECKPOINTS / "zip_bf16.pth")))
    assert json.loads((tmp_path / "folder/config.json").read_text())["torch_dtype"] == "bfloat16"


def test_an_overflow_in_fp16_is_an_error_and_leaves_nothing(tmp_path):
    source = save(tmp_path / "f.safetensors", formula_arrays(TINY) | {"t_block.1.bias": np.full(96, 1e6, "f4")})
    with pytest.raises(UserError, match=r"t_block\.1\.bias has values too large"):
        convert(str(source), tmp_path / "out", dtype="fp16")
    assert list(tmp_path.iterdir()) == [source]


def test_pytorch_opens_the_t5_that_we_write(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    source = saved_model(tmp_path / "source", "t5")
    (tmp_path / "source/spiece.model").write_bytes(b"vocabulary")
    convert(source, tmp_path / "out")
    convert(source, tmp_path / "out.pth")
    model, report = transformers.T5EncoderModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    state = torch.load(tmp_path / "out.pth", weights_only=True)
    assert_same({n: t.numpy() for n, t in state.items()}, {n: t.numpy() for n, t in model.state_dict().items()})
    assert (tmp_path / "out/spiece.model").read_bytes() == b"vocabulary"


def test_the_released_vae_is_described_as_upstream_builds_it(tmp_path):
    config = identify(samples.formula_weights(samples.without(manifest("vae_v1_2_full"), "scale", "shift")))[1]
    export.write_folder(samples.formula_weights({"x": (1,)}), config, tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert written["vae_temporal"] == {"type": "VAE_Temporal_SD", "from_pretrained": None}
    assert set(written["vae_2d"]) == {"type", "from_pretrained", "subfolder"}


@pytest.mark.parametrize("target", ["folder", "f.ckpt", "f.pth"])
def test_memory_follows_the_largest_tensor(tmp_path, monkeypatch, target):
    shapes = samples.t5_shapes(layers=4, width=256, inner=2048)  # twelve tensors of 2 MiB
    export.write_file(samples.formula_weights(shapes), {}, tmp_path / "source.pth", "pth")
    monkeypatch.setattr(loading, "network_shapes", lambda _: shapes)
    monkeypatch.setattr(loading, "described_network", lambda *_: None)  # building a network has a fixed cost
    with samples.memory_below(3 * 2**21):
        convert(str(tmp_path / "source.pth"), tmp_path / target, dtype="bf16")


def test_a_renamed_and_a_reshaped_tensor_are_listed_and_nothing_is_written(tmp_path):
    arrays = formula_arrays(
        samples.without(TINY, "t_block.1.bias") | {"t_block.1.b": (96,), "x_embedder.proj.bias": (4, 4)}
    )
    with pytest.raises(UserError, match=r"(?s)t_block\.1\.bias.*t_block\.1\.b\..*x_embedder\.proj\.bias is \(4, 4\)"):
        convert(str(save(tmp_path / "f.safetensors", arrays)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("ema", "line"), [(True, "Taking the EMA weights"), (False, "Taking the plain weights")])
def test_it_says_and_records_which_weights_it_took(tmp_path, caplog, ema, line):
    caplog.set_level(logging.INFO)
    folder = shutil.copytree(CHECKPOINTS / "epoch0-global_step200", tmp_path / "run")
    shutil.copy(CHECKPOINTS / "zip_fp32.pth", folder / "ema.pt")
    convert(str(folder), tmp_path / "out", ema=ema)
    assert line in caplog.text
    assert open_weights(tmp_path / "out").ema is ema


@pytest.mark.parametrize("ema", [True, False])
def test_our_own_run_saved_by_two_ranks(tmp_path, ema):
    folder, plain = run.checkpoint_path(tmp_path / "run", 5), formula_arrays(TINY)
    slots, files = {"weights": plain, "ema": {name: array / 2 for name, array in plain.items()}}, {}
    for slot, arrays in slots.items():
        for rank in (0, 1):
            pieces = {
                run.piece_key("denoiser", slot, name, rank * array.size // 2): array.reshape(2, -1)[rank]
                for name, array in arrays.items()
            }
            files[f"{slot}-{rank}.safetensors"] = file_digest(save(folder / f"{slot}-{rank}.safetensors", pieces))
    objectives = {"denoiser": {"shapes": TINY, "has_ema": True, "config": {"architectures": ["STDiT3"]}}}
    write_json(folder / run.RECORD, run.sealed({"files": files, "objectives": objectives, "recipe": {}}))
    convert(str(tmp_path / "run"), tmp_path / "out", ema=ema)
    assert_same(arrays_of(open_weights(tmp_path / "out")), slots["ema" if ema else "weights"])
    with pytest.raises(UserError, match="folder of a training run"):
        convert(SOURCE, tmp_path / "run")


def test_stdit2_is_checked_against_its_network(tmp_path):
    arrays = formula_arrays(samples.without(manifest("stdit2_tiny"), "t_block_temp.1.bias"))
    with pytest.raises(UserError, match=r"t_block_temp\.1\.bias"):
        convert(str(save(tmp_path / "f.safetensors", arrays)), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", '{"input_sq_size": 256}'),
        ("c.json", '{"architectures": ["STDiT3"], "input_sq_size": 256}'),
        ("c.yaml", "input_sq_size: 256\nclass_dropout_prob: 1e-1\nbatch_size: 3"),
        ("c.yaml", "model:\n  input_sq_size: 256\n  depth: null"),
        ("c.py", "lr = 1e-4\nmodel = dict(type='STDiT3-XL/2', input_sq_size=2**8, patch_size=(1, 2, 2))"),
    ],
)
def test_config_files(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    convert(SOURCE, tmp_path / "out", config=tmp_path / name)
    assert open_weights(tmp_path / "out").config["input_sq_size"] == 256


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_head: 2", "Did you mean 'num_heads'"),
        ("epochs: 3", "no setting of STDiT3"),
        ("depth: 3", "Missing"),
        ("num_heads: 3", "multiple of"),
        ("- 1", "holds no settings"),
        ("a: [", "line 1"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        convert(SOURCE, tmp_path / "out", config=tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out.pth", {"to": "ckpt"}, "named like a pth file"),
        ("out", {"to": "ckpt"}, r"end in \.ckpt"),
        ("out", {"to": "onnx"}, "not a format"),
        ("out", {"dtype": "int8"}, "not a type"),
        ("ours", {}, "source of the conversion"),
        ("link", {}, "source of the conversion"),
        ("ours/model.safetensors", {}, "source of the conversion"),
        ("theirs", {}, "another program wrote"),
        ("theirs/model.safetensors", {}, "another program wrote"),
        ("theirs/config.json", {}, "is a file"),
        ("theirs/config.json/out", {}, "Cannot write"),
        ("theirs", {"to": "pth"}, "is a folder"),
    ],
)
def test_refused_targets_change_nothing(tmp_path, target, options, message):
    convert(SOURCE, tmp_path / "ours")
    (tmp_path / "link").symlink_to("ours")
    shutil.copytree(SOURCE, tmp_path / "theirs")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        convert(str(tmp_path / "ours"), tmp_path / target, **options)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("target", ["folder", "f.ckpt", "f.pth", "f.safetensors"])
def test_an_earlier_result_is_replaced(tmp_path, target):
    convert(SOURCE, tmp_path / target)
    convert(saved_model(tmp_path / "source", "vae_2d"), tmp_path / target)
    assert open_weights(tmp_path / target).shapes == MODELS["vae_2d"][0]


def test_pixart_becomes_a_complete_stdit3_but_keeps_its_names_for_the_old_port(tmp_path):
    arrays = formula_arrays(samples.pixart_shapes(TINY))
    source = save(tmp_path / "model.safetensors", arrays, {"num_heads": 2})
    convert(str(source), tmp_path / "pixart.ckpt")
    assert set(read_ckpt(tmp_path / "pixart.ckpt").tensors) == set(arrays)
    convert(str(tmp_path / "pixart.ckpt"), tmp_path / "out")
    start = open_weights(tmp_path / "out")
    assert start.shapes == samples.without(TINY, "rope.freqs")
    assert np.array_equal(start.read("spatial_blocks.1.mlp.fc1.weight"), arrays["blocks.1.mlp.fc1.weight"])
    assert not start.read("temporal_blocks.0.attn.proj.weight").any()


@pytest.mark.parametrize("model", ["vae_2d", "pipeline"])
def test_the_spatial_half_for_the_old_port(tmp_path, model):
    convert_spatial_half(saved_model(tmp_path / "source", model), tmp_path / "half.ckpt")
    assert "spatial_vae.module.decoder.norm_out.gamma" in read_ckpt(tmp_path / "half.ckpt").tensors
    half = open_weights(tmp_path / "half.ckpt")
    assert (identify(half)[0], half.shapes) == ("AutoencoderKL", MODELS["vae_2d"][0])
    with pytest.raises(UserError, match="not a VAE"):
        convert_spatial_half(SOURCE, tmp_path / "half.ckpt")
