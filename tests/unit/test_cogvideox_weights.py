import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.families.cogvideox import formats as cogvideox
from mindone_opensora.weights import pipeline
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.lora.files import FILE_NAME, read_lora, write_lora
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.store import Weights
from tests.reference_cases import BUNDLED

DOWN, UP = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((5, 2), np.float32)
PAIR = {"transformer.a.lora_A.weight": DOWN, "transformer.a.lora_B.weight": UP}


TRANSFORMER = cogvideox.TransformerFormat.name


def shapes_of(name):
    return {k: tuple(v) for k, v in json.loads((BUNDLED / "cogvideox/manifests" / f"{name}.json").read_text()).items()}


def test_a_lora_keeps_its_matrices_and_its_alpha(tmp_path):
    pair = {"blocks.0.to_out.0.lora_A.weight": DOWN, "blocks.0.to_out.0.lora_B.weight": UP}
    shapes = {name: matrix.shape for name, matrix in pair.items()}
    write_lora(tmp_path / FILE_NAME, Weights("It", shapes, pair.get, {"lora_alpha": 0.5}), {})
    for source in (tmp_path, tmp_path / FILE_NAME):
        adapter = read_lora(source)
        assert (adapter.config["lora_alpha"], adapter.shapes) == (0.5, shapes)
        assert all(np.array_equal(adapter.read(name), matrix) for name, matrix in pair.items())


@pytest.mark.parametrize("target", ["folder", FILE_NAME])
def test_an_exported_lora_has_diffusers_form_and_knows_its_model(target, tmp_path, script):
    layer, weight = "transformer_blocks.0.to_q", np.zeros((5, 3), np.float32)
    save_file({f"{layer}.weight": weight}, tmp_path / "base.safetensors")
    config = {"architectures": ["LoRA"], "lora_alpha": 4, "base_model": str(tmp_path / "base.safetensors")}
    write_json(tmp_path / "run/config.json", config)
    save_file({f"{layer}.lora_A.weight": DOWN, f"{layer}.lora_B.weight": UP}, tmp_path / "run/model.safetensors")
    for dtype in ("fp32", "fp16"):
        script("convert", f"--dtype {dtype}", tmp_path / "run", tmp_path / "out" / target)
    (written,) = tmp_path.glob(f"out/**/{FILE_NAME}")
    assert load_file(written)[f"transformer.{layer}.lora_A.weight"].dtype == np.float16
    assert np.array_equal(open_model(tmp_path / "out" / target).read(f"{layer}.weight"), 2 * UP @ DOWN)


def test_a_lora_without_an_alpha_counts_once_and_says_so(tmp_path, caplog):
    save_file(PAIR, tmp_path / FILE_NAME)
    assert read_lora(tmp_path).config["lora_alpha"] == 2
    assert "does not record its alpha" in caplog.text


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"transformer.a.lora_A.weight": DOWN}, "{}", "lora_B.weight is missing"),
        ({**PAIR, "text_encoder.a.lora_A.weight": DOWN}, "{}", "text_encoder.a.lora_B.weight is missing"),
        ({**PAIR, "transformer.a.lora_B.weight": DOWN}, "{}", "a has another rank"),
        (PAIR, '{"transformer.use_dora": true}', "uses use_dora"),
        (PAIR, '{"transformer.lora_alpha": "big"}', "is 'big'"),
        (PAIR, "[", "not JSON"),
    ],
)
def test_other_loras_are_refused(tmp_path, tensors, settings, message):
    save_file(tensors, tmp_path / FILE_NAME, {"lora_adapter_metadata": settings})
    with pytest.raises(UserError, match=message):
        read_lora(tmp_path)


@pytest.mark.parametrize(
    ("manifest", "stated", "message"),
    [
        ("transformer_2b", {}, "do not tell use_rotary_positional_embeddings"),
        ("vae", {}, "do not tell scaling_factor or norm_num_groups"),
        ("full_vae", {}, "do not tell scaling_factor\\."),
        ("transformer_2b", {"_class_name": TRANSFORMER, "num_layers": 10**9}, "its tensors have 2"),
    ],
)
def test_settings_are_never_guessed(manifest, stated, message):
    shapes = shapes_of(manifest)
    with pytest.raises(UserError, match=message):
        identify(Weights("It", shapes, None), stated)


def test_a_config_of_diffusers_gets_its_defaults_and_not_a_released_models_values():
    stated = {"_class_name": TRANSFORMER}
    config = identify(Weights("It", shapes_of("full_transformer_5b"), None), stated)[1]
    assert (config["num_layers"], config["use_rotary_positional_embeddings"]) == (42, False)


def test_a_pipeline_names_what_it_lacks(tmp_path):
    write_json(tmp_path / "scheduler/scheduler_config.json", {"prediction_type": "v_prediction"})
    write_json(tmp_path / "transformer/config.json", {"_class_name": "FluxTransformer2DModel"})
    scheduler = cogvideox.SCHEDULER_DEFAULTS | pipeline.scheduler_config(tmp_path)
    assert (scheduler["prediction_type"], scheduler["snr_shift_scale"]) == ("v_prediction", 3)
    with pytest.raises(UserError, match=r"it has no tokenizer/spiece\.model"):
        pipeline.tokenizer_file(tmp_path)
    with pytest.raises(UserError, match="is a FluxTransformer2DModel"):
        pipeline.transformer_config(tmp_path, TRANSFORMER)
