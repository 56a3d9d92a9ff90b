"""Each LoRA reaches the expert that it is for, at the strength that it was trained for."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindone_opensora import Pipeline, UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.families.wan.options import PartsConfig
from mindone_opensora.sampling.experts import open_experts, with_loras
from mindone_opensora.weights.lora.files import FILE_NAME
from mindone_opensora.weights.model import open_model
from tests.unit.test_other_trainers import Model
from tests.unit.test_wan_weights import TINY, lora_in, save_lora_run, tensors_for, two_experts  # noqa: F401
from tests.weight_samples import arrays_of, assert_same

INPUTS = Path(__file__).parents[1] / "inputs"


def experts_of(**options):
    settings = resolve(SampleConfig, [Layer("The test", json.loads(json.dumps(options, default=str)))]).sampling
    return with_loras(open_experts(settings), settings)


def test_a_pair_in_lora_path_is_the_same_as_one_in_each_option(caplog):
    high, low = (INPUTS / f"weights/kite_{side}_noise.safetensors" for side in ("high", "low"))
    model = {"ckpt_path": INPUTS / "pipeline", "ckpt_path_2": INPUTS / "pipeline/transformer"}
    apart = experts_of(**model, lora_path=high, lora_path_2=low, lora_strength=0.5, lora_strength_2=2).merged()
    with caplog.at_level(logging.INFO, "mindone_opensora"):
        together = experts_of(**model, lora_path=[low, high], lora_strength=[2, 0.5]).merged()
    for one, other in zip(apart, together, strict=True):
        assert_same(arrays_of(one), arrays_of(other))
    assert f"high-noise expert takes {high} at" in caplog.text and f"low-noise expert takes {low} at" in caplog.text


@pytest.fixture
def placed(two_experts, tmp_path, monkeypatch):  # noqa: F811
    """Gives the names of each expert's LoRAs."""
    monkeypatch.chdir(tmp_path)

    def place(first, second=(), ckpt_path=two_experts):
        for path in (Path(f"{name}.safetensors") for name in (*first, *second)):
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(lora_in("comfyui"), path)
        paths = [[f"{name}.safetensors" for name in names] for names in (first, second)]
        experts = experts_of(ckpt_path=ckpt_path, lora_path=paths[0], lora_path_2=paths[1])
        return [[adapter.origin.removesuffix(".safetensors") for adapter, _ in own] for own in experts.loras]

    return place


@pytest.mark.parametrize(
    "name",
    [
        "wan2.2_i2v_lightx2v_4steps_lora_v1_low_noise",
        "Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16",
        "Seko-V1/low_noise_model",
        "KiteLowNoise-000012",
        "kite low noise (1)",
        "kite-lownoise",
        "kite_low",
        "kite_LN_e50",
        "high_heels_low_v2",
        "风筝低噪",
        "Wan2.2-I2V-A14B_low_noise_lora/epoch-4",
        "kite_low/20250801_10-00-00/epoch10/adapter_model",
        "low_noise/kite",
    ],
)
def test_a_lora_that_is_named_for_the_low_noise_expert_goes_there(placed, name):
    assert placed([name]) == [[], [name]]


@pytest.mark.parametrize(
    "name", ["kite", "slow_noise", "yellow", "low_poly", "low_angle_HIGH", "high_kite", "my_low_noise_tests/kite"]
)
def test_any_other_lora_goes_to_the_first_expert(placed, name):
    assert placed([name]) == [[name], []]


@pytest.mark.parametrize("pair", [("high_kite", "low_kite"), ("kite-H-e8", "kite-L-e8")])
def test_a_doubtful_word_counts_in_a_pair_or_in_its_option(placed, pair):
    assert placed(pair[::-1]) == placed(pair[:1], pair[1:]) == [[pair[0]], [pair[1]]]
    with pytest.raises(UserError, match="leaves it open"):
        placed(pair[1:])


def test_what_is_ambiguous_or_contradictory_is_refused(placed, two_experts):  # noqa: F811
    with pytest.raises(UserError, match="leaves it open"):
        placed(["kite_high_noise_low_noise"])
    with pytest.raises(UserError, match="is for the high-noise expert, and lora_path_2"):
        placed([], ["kite_high_noise"])
    with pytest.raises(UserError, match="both for the low-noise expert"):
        placed(["kite_low_noise"], ["boat"])
    assert placed(["kite_low_noise"], ["kite_low_noise"]) == [["kite_low_noise"]] * 2
    save_file(tensors_for(TINY), "one.safetensors")
    with pytest.raises(UserError, match="would make one network"):
        placed(["kite_high_noise", "kite_low_noise"], ckpt_path="one.safetensors")
    with pytest.raises(UserError, match="would make one network"):
        open_model(two_experts / "high_noise_model", "kite_low_noise.safetensors")


def test_our_header_counts_before_the_name(two_experts, tmp_path, script):  # noqa: F811
    run = save_lora_run(tmp_path / "run", two_experts / "low_noise_model", expert="low")
    script("convert", "--layout comfyui", run, tmp_path / "high_noise.safetensors")
    loras = experts_of(ckpt_path=two_experts, lora_path=tmp_path / "high_noise.safetensors").loras
    assert list(map(len, loras)) == [0, 1]


def test_the_experts_own_files_are_known_by_their_names(two_experts, tmp_path):  # noqa: F811
    high, low = tmp_path / "wan2.2_t2v_high_noise_14B_fp16.safetensors", tmp_path / "Wan2_2-T2V-A14B-LOW.safetensors"
    for path in (high, low):
        save_file(tensors_for(TINY), path)
    with pytest.raises(UserError, match="is a low-noise expert"):
        experts_of(ckpt_path=low, ckpt_path_2=high)
    with pytest.raises(UserError, match="cannot finish a video"):
        experts_of(ckpt_path=high)
    paired = experts_of(ckpt_path=low, model_path=two_experts).bases
    assert [each.origin for each in paired] == [str(two_experts / "high_noise_model"), str(low)]
    with pytest.raises(UserError, match="Pass --expert low"):
        PartsConfig(pretrained_model_path=str(low), expert="high").source()


@pytest.fixture(scope="module")
def cogvideox(tmp_path_factory):
    """With a LoRA as its makers' trainer saves one by default."""
    model, rng = Model("cogvideox/tiny-t2v", tmp_path_factory.mktemp("model")), np.random.default_rng(0)
    model.pairs = {
        layer: [0.1 * rng.standard_normal(shape, np.float32) for shape in ((128, width), (width, 128))]
        for layer in (f"transformer_blocks.0.attn1.{end}" for end in ("to_q", "to_k", "to_v", "to_out.0"))
        for width in [len(model.tensors[f"{layer}.weight"])]
    }
    model.path = tmp_path_factory.mktemp("lora") / FILE_NAME
    save_file(model.lora("transformer.{layer}.lora_{half}.weight"), model.path, {"format": "pt"})
    return model


def test_a_lora_of_cogvideoxs_own_trainer_needs_its_strength(cogvideox, tmp_path, script):
    model, lora, asked = cogvideox.folder, cogvideox.path, "Set lora_strength to alpha / rank: 0.5"
    with pytest.raises(UserError, match=asked):
        Pipeline.from_pretrained(model, lora_path=lora)
    assert asked in script("convert", "", model, tmp_path / "merged", "--lora_path", lora, status=2).err
    assert asked in script("convert", "", lora, tmp_path / "exported", status=2).err
    assert "lora_strength:" not in script("sample", "--print_config").out
    for strength in (0.5, 1):
        cogvideox.assert_merged(lora, [strength] * 4, strength)
        assert experts_of(ckpt_path=model, lora_path=lora, lora_strength=strength).loras[0][0][1] == strength


def test_it_needs_none_once_its_alpha_is_stated(cogvideox, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(cogvideox.path.read_bytes())
    write_json(tmp_path / "adapter_config.json", {"lora_alpha": 64})
    cogvideox.assert_merged(tmp_path, [0.5] * 4, None)


def test_pefts_file_without_its_config_needs_its_strength(cogvideox, tmp_path):
    save_file(cogvideox.lora("base_model.model.{layer}.lora_{half}.weight"), tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match="PEFT saved both"):
        open_model(cogvideox.folder, tmp_path)
    cogvideox.assert_merged(tmp_path, [2] * 4, 2)
