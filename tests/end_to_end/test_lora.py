"""Open-Sora 1.1 through the commands, and a LoRA on top of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from mindone_opensora import UserError, read_clip
from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.base.files import file_digest
from mindone_opensora.cli.main import main
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.v1_2 import FlowLoss
from mindone_opensora.layers.lora import attach
from mindone_opensora.modeling import loading
from mindone_opensora.training.metrics import read_metrics
from mindone_opensora.weights import lora
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

REPOSITORY = Path(__file__).parents[2]
TINY = ["-c", REPOSITORY / "configs/opensora-v1-1/tiny.yaml", "--csv_path", REPOSITORY / "tests/footage/all.csv"]
ADAPTER = ["--lora_rank", 2, "--lora_alpha", 6, "--use_recompute", "--use_ema", False, "--ckpt_save_steps", 2]
QKV = "blocks.0.attn_temp.qkv"


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    cached = [*TINY, "--cache_folder", folder / "cache"]
    assert run("cache", *cached, "--decode", 1) == 0
    assert run("train", *cached, "--depth", 1, "--output_path", folder / "base", "--train_steps", 30) == 0
    digests = {path: file_digest(path) for path in folder.glob("base/checkpoints/*/*")}
    adapt = [*cached[:2], "--preset", "None", *cached[2:], *ADAPTER, "--pretrained_model_path", folder / "base"]
    assert run("train", *adapt, "--output_path", folder / "lora", "--train_steps", 4) == 0
    assert digests == {path: file_digest(path) for path in digests}
    return folder, adapt


@pytest.mark.slow
def test_open_sora_1_1_trains_from_a_cache_and_samples(runs, tmp_path):
    entries = read_metrics(runs[0] / "base/metrics.jsonl")
    assert all(entry["loss"] == pytest.approx(entry["mse"] + entry["vb"], rel=1e-5) for entry in entries)
    assert np.mean([entry["mse"] for entry in entries[-5:]]) < 0.9 * np.mean([entry["mse"] for entry in entries[:5]])
    assert len({entry["bucket"] for entry in entries}) >= 3
    assert read_clip(runs[0] / "cache/decoded/000.mp4").shape == (8, 24, 40, 3)
    prompt = ["--captions", "a", "--sampling_steps", 2, "--output_path", tmp_path]
    assert run("sample", "--ckpt_path", runs[0] / "lora", *prompt) == 0
    assert read_clip(tmp_path / "000-a.mp4").shape == (8, 24, 40, 3)


@pytest.mark.slow
def test_a_lora_run_holds_only_adapters_and_resumes_exactly(runs, tmp_path, capsys):
    folder, adapt = runs
    assert all(".lora_" in name for name in open_weights(folder / "lora").shapes)
    midway = [*adapt, "--resume", folder / "lora/checkpoints/step-00000002", "--train_steps", 4]
    assert run("train", *midway, "--output_path", tmp_path / "again") == 0
    again, whole = open_weights(tmp_path / "again"), open_weights(folder / "lora")
    assert all(np.array_equal(again.read(name), whole.read(name)) for name in whole.shapes)

    assert run("convert", folder / "base", tmp_path / "other", "--use_ema", False) == 0
    assert run("train", *midway, "--pretrained_model_path", tmp_path / "other", "--output_path", tmp_path / "no") == 2
    assert "began on other weights" in capsys.readouterr().err


@pytest.mark.slow
def test_a_lora_is_exported_small_and_merged_at_a_strength(runs, tmp_path, capsys):
    folder = runs[0]
    assert run("convert", folder / "lora", tmp_path / "adapter") == 0
    assert (
        run("convert", folder / "base", tmp_path / "m", "--lora_path", tmp_path / "adapter", "--lora_strength", 0.5)
        == 0
    )
    adapter, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("adapter", "m"))
    base = open_weights(folder / "base")
    change = 0.5 * 6 / 2 * adapter[f"{QKV}.lora_B.weight"] @ adapter[f"{QKV}.lora_A.weight"]
    assert np.abs(change).max() > 1e-4
    np.testing.assert_allclose(merged[f"{QKV}.weight"] - base.read(f"{QKV}.weight"), change, atol=1e-7)
    changed = {name for name in base.shapes if not np.array_equal(merged[name], base.read(name))}
    assert changed == {name.replace(".lora_A", "") for name in adapter if ".lora_A" in name}

    shutil.copytree(tmp_path / "adapter", tmp_path / "orphan")
    config = tmp_path / "orphan/config.json"
    config.write_text(config.read_text().replace("/base/", "/gone/"))
    assert run("sample", "--ckpt_path", tmp_path / "orphan", "--captions", "a", "--output_path", tmp_path) == 2
    assert "takes the LoRA as lora_path" in capsys.readouterr().err


def drawn(shapes, **config):
    rng = np.random.default_rng(0)
    tensors = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return Weights("drawn", shapes, tensors.__getitem__, config)


@pytest.mark.usefixtures("graph_mode")
def test_adapters_compute_what_their_merged_weights_do():
    """The plain network is compiled first, so the adapted one must not inherit its blocks' graph."""
    architecture = stdit3.STDiT3Config(hidden_size=16, depth=2, num_heads=2, caption_channels=8, model_max_length=4)
    plain, adapted = (loading.build_network(architecture, PORTABLE) for _ in range(2))
    base = drawn(loading.network_shapes(plain))
    adapters = attach(adapted, ["attn.qkv", "fc1", "kv_linear"], 2, 8.0, PORTABLE)
    adapter = drawn(loading.network_shapes(adapters), lora_alpha=8.0)
    assert {name for name, value in adapted.parameters_and_names() if value.requires_grad} == set(adapter.shapes)
    loading.load_into(adapters.base, base)
    loading.load_into(adapters, adapter)
    graphs = [Graph(loss, loss.inputs, dynamic=False) for loss in map(FlowLoss, (plain, adapted))]
    sizes = {"B": 1, "T": 2, "H": 4, "W": 4, "L": 4}
    batch = drawn({field.name: [sizes.get(axis, axis) for axis in field.shape] for field in graphs[0].fields})
    batch = {name: np.abs(batch.read(name)) * 10 for name in batch.shapes}
    losses = []
    for weights in (base, lora.merge(base, adapter)):
        loading.load_into(plain, weights)
        losses.append(to_array(graphs[0](batch)[0]))
    assert abs(losses[0] / losses[1] - 1) > 1e-4
    assert to_array(graphs[1](batch)[0]) == pytest.approx(losses[1], rel=2e-6)


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ({"a.lora_A.weight": (2, 3)}, {"lora_alpha": 1}, "not pairs"),
        ({"a.lora_A.weight": (2, 3), "a.lora_B.weight": (4, 1)}, {"lora_alpha": 1}, "not pairs"),
        ({"a.weight": (4, 3)}, {}, "is no LoRA"),
        ({"a.lora_A.weight": (2, 3), "a.lora_B.weight": (4, 2)}, {}, "does not state lora_alpha"),
        ({"a.lora_A.weight": (2, 5), "a.lora_B.weight": (4, 2)}, {"lora_alpha": 1}, "does not fit"),
    ],
)
def test_a_bad_adapter_is_refused(shapes, config, message):
    with pytest.raises(UserError, match=message):
        lora.merge(drawn({"a.weight": (4, 3)}), drawn(shapes, **config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lora_rank", 2], "needs a model to adapt"),
        (["--lora_alpha", 2], "need lora_rank"),
        (["--vae_checkpoint", REPOSITORY / "tests/reference/checkpoints/hf_folder"], "AutoencoderKL is needed"),
        (["--hidden_size", 64], "multiple of 12"),
    ],
)
def test_a_mistake_gives_status_2(change, message, tmp_path, capsys):
    assert run("train", *TINY, "--output_path", tmp_path, *change) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_target_must_name_a_layer_of_every_block():
    network = loading.build_network(stdit3.PRESETS["tiny"], PORTABLE)
    with pytest.raises(UserError, match=r"Choose among attn\.qkv"):
        attach(network, ["0.attn.qkv"], 2, 2, PORTABLE)
