"""A LoRA from elsewhere fits the adapters whatever its ranks are, and comes out with them again."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindone_opensora import UserError
from mindone_opensora.backend import kernels
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.modeling import loading
from mindone_opensora.training.objectives.adapting import adapted
from mindone_opensora.training.objectives.expert_pair import open_denoising
from mindone_opensora.training.turns import Turns
from mindone_opensora.weights import lora
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.identify import known_formats
from mindone_opensora.weights.lora.continuing import without_padding
from mindone_opensora.weights.lora.files import read_lora, write_comfy_lora
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.sources import open_weights
from tests.everyday import PIPELINE, odd_lora, pair_of_experts


def objective_of(name="wan/tiny-t2v", **settings):
    own = {key: list(map(str, value)) if isinstance(value, list) else str(value) for key, value in settings.items()}
    return open_denoising(resolve_training([*read_layers(name), Layer("The test", own)]))


def started(objective, network="denoiser"):
    _, adapters = objective.build_network(kernels.PORTABLE)
    return adapted(adapters, objective.starts[network].weights, objective.start_loras[network], 0)


def assert_same_model(weights, expected):
    for name in expected.shapes:
        np.testing.assert_allclose(weights.read(name), expected.read(name), atol=1e-6, err_msg=name)


@pytest.mark.parametrize("strength", [1, 0.5])
def test_the_start_is_the_file_and_so_is_its_export(tmp_path, strength):
    path, base = odd_lora(tmp_path / "odd.safetensors"), open_weights(PIPELINE / "transformer")
    objective = objective_of(model_path=PIPELINE, initial_lora_path=path, initial_lora_strength=strength, lora_rank=32)
    assert objective.layout.ranks == {"attn1.to_q": 4, "ffn.net.2": 3}
    start, frozen, _ = started(objective)
    expected = open_model(PIPELINE / "transformer", path, strength)
    assert_same_model(lora.merge(base, start), expected)
    assert np.array_equal(frozen.read("proj_out.weight"), lora.merge(base, start).read("proj_out.weight"))

    write_comfy_lora(
        tmp_path / "again.safetensors", without_padding(start), known_formats()["WanTransformer3DModel"], {}
    )
    assert_same_model(open_model(PIPELINE / "transformer", tmp_path / "again.safetensors"), expected)
    shapes = [read_lora(each, base).shapes for each in (path, tmp_path / "again.safetensors")]
    own, again = ({name: shape for name, shape in each.items() if not name.endswith(".alpha")} for each in shapes)
    assert own == again


def test_base_loras_are_in_the_frozen_model_and_not_in_the_adapters(tmp_path):
    paths = [odd_lora(tmp_path / f"{seed}.safetensors", seed) for seed in range(2)]
    start, frozen, config = started(
        objective_of(model_path=PIPELINE, lora_rank=2, base_lora_path=paths, base_lora_strength=[0.5, 2])
    )
    assert_same_model(frozen, open_model(PIPELINE / "transformer", paths, [0.5, 2]))
    assert not any(start.read(name).any() for name in start.shapes if name.endswith(lora.UP))
    assert [entry["strength"] for entry in config["base_loras"]] == [0.5, 2]


def test_each_expert_takes_the_loras_of_its_name(tmp_path, caplog):
    pipeline = pair_of_experts(tmp_path / "pair")
    low, high = (odd_lora(tmp_path / f"kite_{side}_noise.safetensors", len(side)) for side in ("low", "high"))
    objective = objective_of(model_path=pipeline, expert="both", initial_lora_path=[low, high])
    with caplog.at_level("INFO", "mindone_opensora"):
        for side, part, path in (("high", "transformer", high), ("low", "transformer_2", low)):
            merged = lora.merge(open_weights(pipeline / part), started(objective, side).start)
            assert_same_model(merged, open_model(pipeline / part, path))
            assert f"The {side}-noise expert takes {path} as its initial LoRA" in caplog.text
    with pytest.raises(UserError, match="is for the low-noise expert, and the run trains the other"):
        started(objective_of(model_path=pipeline, expert="high", initial_lora_path=low))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"expert": "both"}, "trains a LoRA for each"),
        ({"expert": "both", "lora_rank": 2}, "is one network"),
        ({"preservation_weight": 1, "trigger_word": "sks"}, "this run trains none"),
        ({"preservation_weight": 1, "lora_rank": 2}, "needs to know the trigger word"),
        ({"base_lora_strength": 2}, "needs base_lora_path"),
    ],
)
def test_a_refusal_names_the_cause(settings, cause):
    with pytest.raises(UserError, match=cause):
        objective_of(model_path=PIPELINE, **settings)


def test_cogvideox_has_comfyuis_names_too(script, tmp_path):
    model = objective_of("cogvideox/tiny-t2v").model.architecture
    write_folder(loading.new_weights(model, 0), loading.describe_architecture(model), tmp_path / "base")
    base, rng, tensors = open_weights(tmp_path / "base"), np.random.default_rng(0), {}
    names = {
        "attn1.to_q": "q",
        "attn1.to_out.0": "attn_out",
        "ff.net.0.proj": "ff_proj",
        "norm1.linear": "norm1.linear",
    }
    for layer in names:
        rows, columns = base.shapes[f"transformer_blocks.0.{layer}.weight"]
        for half, shape in (("A", (2, columns)), ("B", (rows, 2))):
            tensors[f"transformer.transformer_blocks.0.{layer}.lora_{half}.weight"] = rng.random(shape, np.float32)
    save_file(tensors, tmp_path / "own.safetensors", {"lora_alpha": "1"})
    script("convert", "--layout comfyui", tmp_path / "own.safetensors", tmp_path / "comfy.safetensors")
    expected = {f"diffusion_model.blocks.0.{name}.lora_{half}.weight" for name in names.values() for half in "AB"}
    assert load_file(tmp_path / "comfy.safetensors").keys() == expected
    assert_same_model(*(open_model(tmp_path / "base", tmp_path / f"{name}.safetensors") for name in ("comfy", "own")))


@pytest.mark.parametrize("longest", [1, 3, 25])
def test_each_update_has_one_expert(longest):
    turns = Turns(longest)
    sides = [[side for side in ("high", "low") if turns.is_due(side, update)] for update in range(1, 1001)]
    assert sides[:3] == [["high"], ["low"], ["low"]] and all(len(each) == 1 for each in sides)
    assert all(abs(2 * sides[:count].count(["low"]) - count) <= longest for count in range(1000))


def test_the_experts_are_level_at_the_usual_saves_and_change_once_in_a_round():
    turns = Turns(25)
    assert all(turns.updates_of("high", count) == count // 2 for count in (2, 10, 20, *range(50, 2000, 50)))
    assert sum(turns.is_due("high", n) != turns.is_due("high", n + 1) for n in range(51, 1050)) == 20
