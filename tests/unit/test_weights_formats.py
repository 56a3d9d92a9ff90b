import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import EntryNotFoundError

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.containers.ckpt import read_ckpt, write_ckpt
from mindone_opensora.weights.containers.pth import write_pth
from mindone_opensora.weights.hubs.client import HubClient
from mindone_opensora.weights.names import from_port, to_current_layout, to_port
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import write_note
from tests import weight_samples as samples
from tests.weight_samples import CHECKPOINTS, arrays_of, assert_same, formula_arrays, formula_tensors, manifest, save

ONE = {"x": np.ones(1, np.float32)}


def shapes_of(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def write_index(path, weight_map):
    path.write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    "shapes",
    [
        *(pytest.param(manifest(name), id=name) for name in ("stdit3_xl2", "vae_v1_2_full", "vae_2d_full")),
        pytest.param(samples.stdit2_shapes(manifest("stdit3_xl2")), id="stdit2_xl2"),
        pytest.param(samples.t5_shapes(24, 4096, 64, 64, 10240, 32128), id="t5_xxl"),
    ],
)
def test_full_size_names_map_to_the_port_and_back(shapes):
    port = to_port(formula_tensors(shapes))
    assert len(port) == len(shapes) + ("shared.weight" in shapes)
    assert set(port) != set(shapes)
    assert shapes_of(to_current_layout(from_port(port, "port"), "port")) == shapes


def test_the_ports_names_for_the_vae():
    port = shapes_of(to_port(formula_tensors(manifest("vae_2d_full"))))
    assert port["decoder.up.0.block.0.nin_shortcut.weight"] == (128, 256, 1, 1)
    assert port["decoder.up.1.upsample.conv.bias"] == (256,)
    assert port["encoder.down.0.downsample.conv.bias"] == (128,)
    assert port["encoder.mid.attn_1.proj_out.weight"] == (512, 512, 1, 1)
    assert port["decoder.norm_out.gamma"] == (128,)
    assert port["encoder.mid.attn_1.norm.beta"] == port["decoder.mid.block_2.norm1.gamma"] == (512,)
    assert not [name for name in port if "_block" in name or "resnets" in name]


def test_the_ports_names_for_the_denoiser_and_t5():
    converted = read_ckpt(CHECKPOINTS / "port_converted.ckpt").tensors
    assert shapes_of(to_port(formula_tensors(manifest("stdit3_checkpoint")))) == shapes_of(converted)
    assert {name for name in to_port(formula_tensors(samples.t5_shapes())) if not name.endswith(".weight")} == {
        "shared.embedding_table",
        "encoder.embed_tokens.embedding_table",
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.embedding_table",
    }


def test_linear_patches_become_a_kernel():
    tensors = from_port(
        formula_tensors({"x_embedder.proj.weight": (1152, 16), "blocks.0.attn_temp.proj.bias": (1,)}), "port"
    )
    assert tensors["x_embedder.proj.weight"].read().shape == (1152, 4, 1, 2, 2)


def test_a_vae_trained_by_the_port(tmp_path):
    arrays = formula_arrays(manifest("vae_pipeline_tiny"))
    port = {
        f"autoencoder.{n.replace('.gamma', '._backbone.gamma')}": t for n, t in to_port(samples.lazy(arrays)).items()
    }
    write_ckpt(tmp_path / "vae_3d-e1.ckpt", port, write_note({}, None))
    assert_same(arrays_of(open_weights(tmp_path / "vae_3d-e1.ckpt")), arrays)


def test_old_diffusers_attention_names(tmp_path):
    arrays = old = formula_arrays(samples.spatial_vae_shapes())
    for new_name, old_name in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        old = {name.replace(new_name, old_name): array for name, array in old.items()}
    save(tmp_path / "diffusion_pytorch_model.safetensors", old)
    assert_same(arrays_of(open_weights(tmp_path)), arrays)
    with pytest.raises(UserError, match="twice"):
        open_weights(save(tmp_path / "both.safetensors", old | arrays))


@pytest.mark.parametrize("tables", [["shared"], ["encoder.embed_tokens"], ["shared", "encoder.embed_tokens"]])
def test_t5_is_reduced_to_its_encoder(tmp_path, tables):
    arrays = formula_arrays(samples.t5_shapes())
    stored = samples.without(arrays, "shared") | {f"{name}.weight": arrays["shared.weight"] for name in tables}
    stored |= {"decoder.block.0.layer.0.layer_norm.weight": ONE["x"], "lm_head.weight": ONE["x"]}
    assert_same(arrays_of(open_weights(save(tmp_path / "t5.safetensors", stored))), arrays)


@pytest.mark.parametrize("prefix", ["module.", "network."])
def test_a_prefix_is_kept_if_no_known_network_is_under_it(tmp_path, prefix):
    assert list(open_weights(save(tmp_path / "f.safetensors", {f"{prefix}x": ONE["x"]})).shapes) == [f"{prefix}x"]


def test_upstreams_training_folder(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "epoch0-global_step200", tmp_path / "run")
    (folder / "model/config.json").write_text('{"input_sq_size": 256}')
    assert open_weights(folder).ema is False
    shutil.copy(CHECKPOINTS / "legacy_fp32.pth", folder / "ema.pt")
    for source, ema, taken in [(folder, True, True), (folder, False, False), (folder / "ema.pt", True, True)]:
        weights = open_weights(source, ema=ema)
        assert (weights.ema, weights.config) == (taken, {"input_sq_size": 256})
        assert weights.read("t_block.1.bias").dtype.name == ("float32" if taken else "bfloat16")


def test_a_config_describes_only_the_folders_own_weights(tmp_path):
    assert open_weights(save(tmp_path / "model.safetensors", ONE, {"depth": 1})).config == {"depth": 1}
    assert open_weights(save(tmp_path / "other.safetensors", ONE)).config == {}


@pytest.mark.parametrize("shard", ["../outside.safetensors", "ABSOLUTE", "..", "..\\outside", "a\0b", "", 3])
def test_shard_names_cannot_leave_their_folder(tmp_path, shard):
    outside = save(tmp_path / "outside.safetensors", ONE)
    (tmp_path / "model").mkdir()
    write_index(tmp_path / "model/model.safetensors.index.json", {"x": str(outside) if shard == "ABSOLUTE" else shard})
    with pytest.raises(UserError, match="not a file name in its own folder"):
        open_weights(tmp_path / "model")


def test_missing_and_incomplete_shards(tmp_path):
    write_index(tmp_path / "model.safetensors.index.json", {"x": "a.safetensors", "y": "a.safetensors"})
    with pytest.raises(UserError, match=r"a\.safetensors is missing"):
        open_weights(tmp_path)
    save(tmp_path / "a.safetensors", ONE)
    with pytest.raises(UserError, match="lacks y"):
        open_weights(tmp_path)


def test_a_tensor_that_the_index_forgets_is_not_lost(tmp_path):
    write_index(tmp_path / "model.safetensors.index.json", {"x": "a.safetensors"})
    save(tmp_path / "a.safetensors", ONE | {"y": ONE["x"]})
    assert set(open_weights(tmp_path).shapes) == {"x", "y"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<html>Not found</html>", "not a safetensors, PyTorch or MindSpore"),
    ],
)
def test_files_that_are_not_weights(tmp_path, content, message):
    (tmp_path / "f.pth").write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path / "f.pth")


def test_a_folder_needs_exactly_one_model(tmp_path):
    with pytest.raises(UserError, match="holds no weights"):
        open_weights(tmp_path)
    save(tmp_path / "a.safetensors", ONE)
    assert list(open_weights(tmp_path).shapes) == ["x"]
    os.mkfifo(tmp_path / "b.pth")
    with pytest.raises(UserError, match=r"a\.safetensors, b\.pth"):
        open_weights(tmp_path)
    with pytest.raises(UserError, match="not a regular file"):
        open_weights(tmp_path / "b.pth")


def test_a_file_of_a_newer_release(tmp_path):
    write_pth(tmp_path / "f.pth", samples.lazy(ONE), '{"format": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        open_weights(tmp_path / "f.pth")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves org/model from the folder `remote` into a cache of links, as the client does. Lists what it served."""
    served = []

    def download(repository, name, revision, endpoint):
        if repository != "org/model":
            raise OSError("404 Client Error\nRepository Not Found")
        if not (tmp_path / "remote" / name).exists():
            raise EntryNotFoundError(name)
        assert revision == ("c0ffee" if served else None)
        link = tmp_path / "snapshots/c0ffee" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "remote" / name)
        served.append(name)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")  # which leaves the whole download to that function
    monkeypatch.setattr(HubClient, "why_offline", lambda *_: "")
    monkeypatch.chdir(tmp_path)
    return served


def test_only_the_encoders_shards_and_the_tokenizer_are_fetched(hub):
    arrays, remote = formula_arrays(samples.t5_shapes()), Path("remote/text")
    write_pth(remote / "one.bin", samples.lazy(arrays), write_note({}, None))
    write_index(
        remote / "pytorch_model.bin.index.json", dict.fromkeys(arrays, "one.bin") | {"lm_head.weight": "two.bin"}
    )
    for name in ("config.json", "spiece.model", "two.bin", "tf_model.h5"):
        (remote / name).write_text("{}")
    weights = open_weights("org/model/text")
    assert hub == [f"text/{n}" for n in ("config.json", "pytorch_model.bin.index.json", "one.bin", "spiece.model")]
    assert (weights.folder / "spiece.model").is_symlink()
    assert_same(arrays_of(weights), arrays)


CAUSAL_NAME = "decoder.mid.attn_1.q.conv.weight"


@pytest.fixture
def plan_vae(hub):
    """Writes Open-Sora-Plan's folder into the hub. Each number in `layout` stands for a state dict of that value."""
    torch = pytest.importorskip("torch")

    def filled(layout, prefix=""):
        if isinstance(layout, dict):
            return {key: filled(part, "module." * (key == "ema_state_dict")) for key, part in layout.items()}
        return {prefix + name: torch.full((1,), layout) for name in (CAUSAL_NAME, "loss.logvar")}

    def write(layout):
        Path("remote/vae").mkdir(parents=True)
        torch.save(filled(layout), "remote/vae/checkpoint.ckpt")
        Path("remote/vae/config.json").write_text('{"_class_name": "CausalVAEModel", "hidden_size": 64}')
        return Path("remote/vae")

    return write


@pytest.mark.parametrize(
    ("layout", "preferred", "plain"),
    [
        ({"ema_state_dict": 2}, 2, 2),
        ({"ema_state_dict": 2, "state_dict": 1}, 2, 1),
        ({"ema_state_dict": 2, "state_dict": {"gen_model": 1}}, 2, 1),
        ({"ema_state_dict": {}, "state_dict": 1}, 1, 1),
        ({"state_dict": {"gen_model": 1}}, 1, 1),
        (1, 1, 1),
    ],
)
def test_open_sora_plans_vae_gives_the_weights_that_upstream_takes(plan_vae, layout, preferred, plain):
    folder = plan_vae(layout)
    for ema, value in ((True, preferred), (False, plain)):
        weights = open_weights(folder, ema=ema)
        assert {name: array.item() for name, array in arrays_of(weights).items()} == {CAUSAL_NAME: value}
        assert bool(weights.ema) == (value == 2)


@pytest.mark.parametrize("other", [None, "converted.ckpt", "diffusion_pytorch_model.safetensors"])
@pytest.mark.parametrize("source", ["remote/vae", "remote/vae/checkpoint.ckpt", "org/model/vae"])
def test_open_sora_plans_checkpoint_is_found_and_has_its_config(plan_vae, source, other):
    folder = plan_vae({"ema_state_dict": 2, "state_dict": {"gen_model": 1}})
    if other:
        save(folder / other, ONE)
    weights = open_weights(source)
    assert (weights.read(CAUSAL_NAME).item(), weights.config.get("hidden_size")) == (2, 64)


def test_another_models_checkpoint_is_not_read_by_open_sora_plans_rules(tmp_path):
    torch = pytest.importorskip("torch")
    saved = {"state_dict": {"x": torch.zeros(1)}, "ema_state_dict": {"x": torch.ones(1)}}
    torch.save(saved, tmp_path / "checkpoint.ckpt")
    (tmp_path / "config.json").write_text("not JSON")
    weights = open_weights(tmp_path / "checkpoint.ckpt")
    assert (weights.read("x").item(), weights.config) == (0, {})


def test_one_file_of_a_hub_repository(hub):
    save(Path("remote/large.safetensors"), ONE)
    Path("org").mkdir()
    assert_same(arrays_of(open_weights("hf://org/model/large.safetensors")), ONE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/stdit4", r"do not exist.*Did you mean 'stdit3'"),
        ("elsewhere/stdit.ckpt", "do not exist"),
        ("./a/b", "do not exist"),
        ("", "do not exist"),
        ("x" * 300, "too long"),
        ("org/absent", "not a local file or folder, and the hub.*404"),
        ("org/model/absent", "absent/config.json"),
    ],
)
def test_sources_that_do_not_exist(hub, source, message):
    Path("models/stdit3").mkdir(parents=True)
    with pytest.raises(UserError, match=message):
        open_weights(source)
