"""Whole models and LoRAs as other trainers save them, for every family."""

import copy
import json
import math
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindone_opensora import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.config.load import read_layers, resolve_training
from mindone_opensora.modeling import loading
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.lora.files import FILE_NAME
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.sources import open_weights
from tests.weight_samples import arrays_of, assert_same

RANK, ALPHA = 4, 2
SETTINGS = {"r": RANK, "lora_alpha": ALPHA}
PEFT = "base_model.model.{layer}.lora_{half}.weight"
DIFFUSERS = "transformer.{layer}.lora_{half}.weight"


class Model:
    def __init__(self, config, folder):
        layers = read_layers(config)
        architecture = open_objective(resolve_training(layers)).model.architecture
        self.config, self.folder = loading.describe_architecture(architecture), folder
        self.tensors = {n: t.copy() for n, t in arrays_of(loading.new_weights(architecture, 0)).items()}
        self.save(folder, self.tensors)
        names = [name for name in self.tensors if re.search(r"blocks\.0\..*(to_q|qkv|q_linear|to_k)\.weight", name)]
        rng, self.pairs = np.random.default_rng(0), {}
        for name in names[:2]:
            shapes = (RANK, self.tensors[name].shape[1]), (len(self.tensors[name]), RANK)
            self.pairs[name.removesuffix(".weight")] = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def save(self, folder, tensors):
        write_json(folder / "config.json", self.config)
        save_file(tensors, folder / "model.safetensors")

    def lora(self, key):
        return {
            key.format(layer=layer, flat=layer.replace(".", "_"), half=half, way=way): matrix
            for layer, pair in self.pairs.items()
            for half, way, matrix in zip("AB", ("down", "up"), pair, strict=True)
        }

    def assert_merged(self, lora, scales=(ALPHA / RANK,) * 2, strength=1):
        merged = open_model(self.folder, lora, strength)
        for (layer, (down, up)), scale in zip(self.pairs.items(), scales, strict=True):
            expected = self.tensors[f"{layer}.weight"] + scale * up @ down
            np.testing.assert_allclose(merged.read(f"{layer}.weight"), expected, atol=1e-5)


@pytest.fixture(scope="module", params=["opensora-v1-2/tiny", "cogvideox/tiny-t2v", "wan/tiny-t2v"])
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp("model"))


def torch_tensors(arrays):
    torch = pytest.importorskip("torch")
    return torch, {name: torch.from_numpy(values) for name, values in arrays.items()}


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.module.", "model.diffusion_model.", ""])
def test_wrappers_are_removed_from_a_models_names(model, prefix, tmp_path):
    inner = "blocks.0._checkpoint_wrapped_module._orig_mod."
    model.save(tmp_path, {prefix + name.replace("blocks.0.", inner): t for name, t in model.tensors.items()})
    assert_same(arrays_of(open_weights(tmp_path)), model.tensors)


def save_deepspeed(folder, arrays, name="mp_rank_00_model_states.pt", **more):
    torch, tensors = torch_tensors(arrays)
    (folder / "step9").mkdir(parents=True, exist_ok=True)
    (folder / "latest").write_text("step9\n")
    state = {"module": tensors, "optimizer": None, "sparse_tensor_module_names": set(), "ds_version": "0.16.2"}
    torch.save(state | more, folder / "step9" / name)


def test_a_deepspeed_checkpoint_opens_by_its_folder_its_subfolder_or_its_file(model, tmp_path, script):
    run = tmp_path / "run"
    save_deepspeed(run, {f"_orig_mod.{name}": values for name, values in model.tensors.items()})
    (run / "step1").mkdir()
    (run / "step1/mp_rank_00_model_states.pt").write_text("an earlier one")
    for source in (run / "step9", run / "step9/mp_rank_00_model_states.pt"):
        assert_same(arrays_of(open_weights(source)), model.tensors)
    script("convert", "", run, tmp_path / "out.safetensors", "--config", model.folder / "config.json")
    assert_same(load_file(tmp_path / "out.safetensors"), model.tensors)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (0, {}),
        (0, {"name": "zero_pp_rank_0_mp_rank_00_model_states.pt"}),
        (1, {"name": "mp_rank_01_model_states.pt"}),
        (1, {"client_state": range(3)}),
    ],
)
def test_a_deepspeed_checkpoint_without_the_whole_model_names_the_script_that_gathers_it(size, options, tmp_path):
    save_deepspeed(tmp_path, {"proj_out.weight": np.zeros(size, np.float32)}, **options)
    with pytest.raises(UserError, match=r"DeepSpeed.*zero_to_fp32\.py"):
        open_weights(tmp_path)


def test_a_model_with_its_adapters_attached_is_refused(tmp_path):
    names = ("to_q.base_layer.weight", "to_q.lora_A.default.weight")
    save_file({name: np.ones((1, 1)) for name in names}, tmp_path / "both.safetensors")
    with pytest.raises(UserError, match="merge_and_unload"):
        open_model(tmp_path / "both.safetensors")


@pytest.mark.parametrize(
    ("key", "header"),
    [
        (DIFFUSERS, {"lora_config": json.dumps(SETTINGS)}),
        (
            "transformer._orig_mod.{layer}.lora_{half}.weight",
            {"lora_adapter_metadata": '{"transformer.lora_alpha": 2}'},
        ),
        ("module.base_model.model._orig_mod.module.{layer}.lora_{half}.my-style.weight", {"lora_alpha": "2"}),
        ("lora_unet___orig_mod_{flat}.lora_{way}.weight", {"ss_network_alpha": "2.0"}),
    ],
)
def test_an_alpha_in_the_header_counts(model, key, header, tmp_path, caplog):
    save_file(model.lora(key), tmp_path / "any.safetensors", header)
    model.assert_merged(tmp_path)
    assert "alpha" not in caplog.text.replace(str(tmp_path), "")


@pytest.mark.parametrize("prefix", ["lora_unet_", "lora_unet__"])
def test_kohyas_layers_each_have_their_own_alpha(model, prefix, tmp_path):
    alphas = {f"{prefix}{x.replace('.', '_')}.alpha": np.array(at + 1.0) for at, x in enumerate(model.pairs)}
    tensors = model.lora(prefix + "{flat}.lora_{way}.weight") | alphas
    save_file(tensors, tmp_path / "kohya.safetensors", {"ss_network_alpha": "8"})
    model.assert_merged(tmp_path / "kohya.safetensors", (1 / RANK, 2 / RANK))


@pytest.mark.parametrize("prefix", ["", "pipe.dit."])
def test_diffsynths_lora_records_no_alpha_and_says_so(model, prefix, tmp_path, caplog):
    save_file(model.lora(prefix + "{layer}.lora_{half}.default.weight"), tmp_path / "epoch-1.safetensors")
    model.assert_merged(tmp_path / "epoch-1.safetensors", strength=0.5)
    assert "does not record its alpha" in caplog.text


def save_peft(folder, tensors, **settings):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", **SETTINGS, **settings})
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("subfolder", ["", "style"])
def test_pefts_folder_opens(model, subfolder, tmp_path):
    save_peft(tmp_path / subfolder, model.lora(PEFT))
    model.assert_merged(tmp_path)


def test_pefts_older_file_opens(model, tmp_path):
    torch, tensors = torch_tensors(model.lora(PEFT))
    write_json(tmp_path / "adapter_config.json", SETTINGS)
    torch.save(tensors, tmp_path / "adapter_model.bin")
    model.assert_merged(tmp_path)


def test_patterns_and_rank_stabilisation_scale_as_in_peft(model, tmp_path, caplog):
    model, (first, second) = copy.deepcopy(model), model.pairs
    down, up = model.pairs[second]
    model.pairs[second] = [down[:1].copy(), up[:, :1].copy()]
    patterns = {"^" + first.replace(".0.", r"\.\d+\."): 6, "absent": 1}
    save_peft(tmp_path, model.lora(PEFT), alpha_pattern=patterns, rank_pattern={second: 1}, use_rslora=True)
    model.assert_merged(tmp_path, (6 / math.sqrt(RANK), ALPHA))
    assert "no layer fits absent" in caplog.text


def test_pefts_lora_converts_to_diffusers_form_without_its_model(tmp_path, script):
    pair = {"A": np.ones((RANK, 3), np.float32), "B": np.ones((5, RANK), np.float32)}
    save_peft(tmp_path / "in", {PEFT.format(layer="transformer_blocks.0.to_q", half=h): m for h, m in pair.items()})
    script("convert", "", tmp_path / "in", tmp_path / "out")
    assert set(load_file(tmp_path / "out" / FILE_NAME)) == {
        DIFFUSERS.format(layer="transformer_blocks.0.to_q", half=half) for half in pair
    }


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ("{layer}.lora_magnitude_vector", {}, "is a DoRA"),
        ("{layer}.dora_scale", {}, "is a DoRA"),
        ("{layer}.lokr_w1", {}, "is a LoKr"),
        ("{layer}.lora_B.bias", {}, r"lora_B\.bias is unexpected"),
        ("lora_te_block_0_q.lora_down.weight", {}, "lora_te_block_0_q.* is unexpected"),
        ("proj_out.lora_A.other.weight", {}, "the adapters one, other"),
        (None, {"use_dora": True}, "uses use_dora"),
        (None, {"peft_type": "ADALORA"}, "peft_type ADALORA"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights pissa"),
        (None, {"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_nothing_of_a_lora_is_dropped_in_silence(model, extra, settings, message, tmp_path):
    more = {extra.format(layer=next(iter(model.pairs))): np.ones(1)} if extra else {}
    save_peft(tmp_path, model.lora("{layer}.lora_{half}.one.weight") | more, **settings)
    with pytest.raises(UserError, match=message):
        open_model(model.folder, tmp_path)
