import json
from pathlib import Path

import pytest

from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.commands.bench import WORKLOADS
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.options import OpenSoraConfig
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.objectives.objective import open_objective

CONFIGS = Path(__file__).parents[2] / "configs" / "opensora-v1-2"


def planned(script, name, flags=""):
    return json.loads(script("plan", f"--json {flags} -c", CONFIGS / f"{name}.yaml").out)


@pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])
def test_the_stages_fit_eight_cards_with_both_encoders(stage, script):
    report = planned(script, stage, "--cards 8")
    assert report["fits"] and report["encoders"] == ["the VAE", "T5"]
    assert all(row["largest_batch"] >= row["batch_size"] for row in report["buckets"])
    assert "workspace" in report["caveat"] and report["budget_gib"] == 46.75


@pytest.mark.slow
def test_the_largest_batch_is_the_last_that_fits(script):
    largest = planned(script, "720x1280x51")["buckets"][0]["largest_batch"]
    fits = [planned(script, "720x1280x51", f"--batch_size {size}")["fits"] for size in (largest, largest + 1)]
    assert fits == [True, False]


@pytest.mark.slow
def test_the_suggested_settings_make_a_long_clip_fit(script):
    report = planned(script, "720x1280x51", "--num_frames 408")
    assert not report["fits"] and report["cheapest"]["sequence_parallel_shards"] == 4
    flags = " ".join(f"--{name} {value}" for name, value in report["cheapest"].items())
    assert planned(script, "720x1280x51", f"--num_frames 408 {flags}")["fits"]
    assert "No settings fit" in script("plan", "--num_frames 408 --cards 1 -c", CONFIGS / "720x1280x51.yaml").out


@pytest.mark.parametrize("config", ["wan/tiny-t2v", "cogvideox/tiny-i2v"])
def test_each_network_is_built_once_however_many_shapes_there_are(config, script, monkeypatch):
    built, build = [], loading.build_network
    monkeypatch.setattr(loading, "build_network", lambda first, *rest: built.append(first.kind) or build(first, *rest))
    script("plan", f"--lora_rank 4 --val_csv_path held_out.csv -c {config}")
    assert len(built) == len(set(built)) == (2 if "cogvideox" in config else 3)  # its cache spares T5


def cost_spread(config):
    sizes_only = {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl"}
    model = open_objective(resolve(OpenSoraConfig, [Layer("", sizes_only)])).model
    costs = [model.flops(shapes[0], 300) for _, shapes in config.data.batch_shapes()]
    return max(costs) / min(costs)


def test_a_rebalanced_table_is_a_config_with_batches_of_like_cost(script, tmp_path):
    script("plan", "-c", CONFIGS / "stage2.yaml", "--write_buckets", tmp_path / "even.yaml")
    before, after = (resolve(OpenSoraConfig, read_layers(p)) for p in (CONFIGS / "stage2.yaml", tmp_path / "even.yaml"))
    assert cost_spread(after) < 2 < cost_spread(before)
    assert (after.model, after.vae, after.text) == (before.model, before.vae, before.text)
    assert (
        "exists"
        in script("plan", "-c", CONFIGS / "stage2.yaml", "--write_buckets", tmp_path / "even.yaml", status=2).err
    )


@pytest.mark.usefixtures("graph_mode")
def test_the_formula_counts_the_parameters_that_training_builds():
    config = resolve(OpenSoraConfig, read_layers(CONFIGS / "tiny.yaml"))
    objective, shapes = open_objective(config), [BatchShape(1, 5, 32, 32)]
    (step,) = build_steps(config, objective, shapes, Topology(), None).values()
    held, trained = (
        sum(p.size for p in group) for group in (step.sharding.parameters.values(), step.sharding.trainable)
    )
    assert objective.memory(shapes).state_bytes(Setup.of(config, 1)) == 2 * held + 12 * trained


def test_xl2_has_the_released_parameter_count_and_3b_about_three_billion():
    counts = {}
    for name in ("XL/2", "3B/2"):
        network = loading.build_network(stdit3.PRESETS[name], PORTABLE)
        counts[name] = sum(p.size for key, p in network.parameters_and_names() if key != "y_embedder.y_embedding")
    assert counts["XL/2"] == 1_207_643_972 and 3.1e9 < counts["3B/2"] < 3.3e9


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_our_flop_count_agrees_with_the_baselines(name):
    workload = WORKLOADS[name]
    model = open_objective(workload.config()).model
    assert model.activations(workload.shape, 1, LoraConfig()).tokens == 1280
    assert model.flops(workload.shape, workload.text_tokens) / 1e9 == pytest.approx(workload.nominal_gflop, rel=0.03)


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        ("plan", "--cards 0", "--cards is 0"),
        ("plan", "", "size to train at"),
        ("plan", "--image_size 64 64 --dtype fp32", "bf16 and fp16"),
        ("plan", "-c cogvideox/5b-sft --write_buckets absent.yaml", "only one bucket"),
        ("bench", "narow", "Did you mean 'narrow'"),
        ("bench", "narrow card-720p", "two commands"),
    ],
)
def test_mistakes(command, line, message, script):
    assert message in script(command, line, status=2).err


def test_previews_bring_the_vae_alone_since_their_prompts_are_embedded_first(script):
    assert planned(script, "720x1280x51", "--cache_folder cache --preview_prompts a")["encoders"] == ["the VAE"]


def test_validation_brings_back_the_vae_but_not_the_text_encoder(script):
    cached = planned(script, "720x1280x51", "--cache_folder cache")
    validated = planned(script, "720x1280x51", "--cache_folder cache --val_csv_path held_out.csv")
    assert cached["encoders"] == [] and validated["encoders"] == ["the VAE"]
    assert 0 < validated["buckets"][0]["peak_gib"] - cached["buckets"][0]["peak_gib"] < 8  # T5 alone takes more
