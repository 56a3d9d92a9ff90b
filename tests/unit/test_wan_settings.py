"""Wan's noise levels, its shipped configs, and each released model's defaults."""

import json

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.families.wan.model import Wan, sampling_schedule
from mindone_opensora.families.wan.options import WanTrainConfig
from mindone_opensora.families.wan.releases import NEGATIVE_PROMPT, RELEASES
from mindone_opensora.families.wan.vace import Vace
from mindone_opensora.modeling.loading import parse_architecture
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.training.objectives.objective import open_objective


def config_of(name, **changes):
    return resolve(WanTrainConfig, [*read_layers(f"wan/{name}"), Layer("The test", changes)])


def times_of(**changes):
    return open_objective(config_of("tiny-t2v", **changes)).model.training_times((9, 32, 32))


@pytest.mark.parametrize("method", ["logit-normal", "uniform"])
@pytest.mark.parametrize("expert", [None, "high", "low"])
def test_an_expert_gets_its_part_of_the_shifted_distribution(method, expert):
    rng, side = np.random.default_rng(0), {"expert": expert, "boundary_ratio": 0.875} if expert else {}
    levels = rng.random(200_000) if method == "uniform" else 1 / (1 + np.exp(-rng.normal(0.5, 1, 200_000)))
    whole = 1000 * 5 * levels / (1 + 4 * levels)
    expected = {None: whole, "high": whole[whole >= 875], "low": whole[whole < 875]}[expert]
    times = times_of(sample_method=method, flow_shift=5, logit_loc=0.5, **side)
    drawn, shares = times.draw(rng, 20_000), [0.05, 0.25, 0.5, 0.75, 0.95]
    np.testing.assert_allclose(np.quantile(drawn, shares), np.quantile(expected, shares), atol=12)
    low, high = {None: (0, 1000), "high": (875, 1000), "low": (0, 875)}[expert]
    assert low - 1e-3 <= drawn.min() and drawn.max() <= high + 1e-3
    assert [times.at(0), times.at(1)] == pytest.approx([low, high], abs=1e-3)


def test_the_bell_has_the_mean_one_and_ends_at_zero():
    times = times_of(sample_method="uniform", flow_shift=5, loss_weighting="bell")
    assert times.weights(times.draw(np.random.default_rng(0), 100_000)).mean() == pytest.approx(1, abs=0.01)
    assert times.weights(np.array([0.0, 1000.0])) == pytest.approx([0, 0])


@pytest.mark.parametrize(("shift", "steps"), [(3, 12), (12, 26)])
def test_the_shift_decides_how_many_of_40_steps_the_first_expert_runs(shift, steps):
    assert (np.floor(sampling_schedule("unipc", 40, shift).times) >= 875).sum() == steps


def completed(preset, model_path, experts=1, **given):
    model = Vace if "vace" in preset else Wan
    architecture = parse_architecture(model.architecture_class, RELEASES[preset].transformer, "It")
    defaults = Defaults(model, architecture, Layer("It", {}), experts, model_path)
    return defaults.under(resolve(SampleConfig, [Layer("The test", given)]))


@pytest.mark.parametrize(
    ("preset", "size", "expected"),
    [
        ("2.1-t2v-1.3b", (81, 480, 832, 16), (50, 5, 5, None, None)),
        ("2.1-t2v-14b", (81, 720, 1280, 16), (50, 5, 5, None, None)),
        ("2.1-i2v-14b-480p", (81, 480, 832, 16), (40, 3, 5, None, None)),
        ("2.1-i2v-14b-720p", (81, 720, 1280, 16), (40, 5, 5, None, None)),
        ("2.2-ti2v-5b", (121, 704, 1280, 24), (50, 5, 5, None, None)),
        ("2.2-t2v-a14b", (81, 720, 1280, 16), (40, 12, 4, 3, 0.875)),
        ("2.2-i2v-a14b", (81, 720, 1280, 16), (40, 5, 3.5, None, 0.9)),
        ("2.1-flf2v-14b-720p", (81, 720, 1280, 16), (50, 16, 5, None, None)),
        ("2.1-vace-1.3b", (81, 480, 832, 16), (50, 3, 5, None, None)),
        ("2.1-vace-14b", (81, 720, 1280, 16), (50, 5, 5, None, None)),
        ("2.2-vace-fun-a14b", (81, 720, 1280, 16), (50, 12, 5, None, 0.875)),
    ],
)
def test_each_model_has_its_makers_defaults_whatever_its_folder_says(preset, size, expected, tmp_path):
    folder = tmp_path / f"{RELEASES[preset].repository}-Diffusers"
    write_json(
        folder / "scheduler/scheduler_config.json", {"_class_name": "UniPCMultistepScheduler", "flow_shift": 3.0}
    )
    config = completed(preset, str(folder), 2 if "a14b" in preset else 1)
    video, sampling = config.video, config.sampling
    assert (int(video.num_frames), *video.image_size, video.fps) == size
    names = ("sampling_steps", "flow_shift", "guidance_scale", "guidance_scale_2", "boundary_ratio")
    assert tuple(getattr(sampling, name) for name in names) == expected
    of_the_camera = {"2.1-i2v": "镜头晃动，", "2.1-flf": "镜头切换，镜头晃动，"}.get(preset[:7], "")
    assert sampling.negative_prompt == of_the_camera + NEGATIVE_PROMPT


def test_what_the_user_or_the_folder_has_chosen_wins(tmp_path):
    write_json(
        tmp_path / "scheduler/scheduler_config.json", {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 8}
    )
    sampling = completed("2.2-t2v-a14b", str(tmp_path), 2, guidance_scale=1, negative_prompt="").sampling
    assert (sampling.sampler, sampling.flow_shift, sampling.guidance_scale_2, sampling.negative_prompt) == (
        "euler",
        8,
        None,
        "",
    )


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("preset", RELEASES)
def test_every_shipped_config_is_its_models_and_keeps_its_rules(preset, tuning, caplog):
    config = config_of(f"{preset}-{tuning}")
    offline = config.offline_settings()
    assert offline["preset"] == preset and bool(config.lora.lora_rank) == (tuning == "lora")
    open_objective(config_of(f"{preset}-{tuning}", **offline))
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tiny-t2v", {"image_size": [32, 32], "num_frames": 8}, "such as 5 or 9, not 8"),
        ("tiny-t2v", {"bucket_config": {"32": {16: [1, 1]}}}, "such as 13 or 17, not 16"),
        ("tiny-t2v", {"first_frame_probability": 0.5}, "for the 5B alone"),
        ("tiny-t2v", {"boundary_ratio": 0.5}, "boundary_ratio needs expert"),
        ("tiny-t2v", {"preset": "2.2-t2v-a14b"}, "Pass --expert both, high or low"),
        ("tiny-t2v", {"image_encoder_path": "random:tiny"}, "has no image encoder"),
        ("tiny-t2v", {"transformer": {"num_layer": 1}}, "Did you mean 'num_layers'"),
        ("tiny-ti2v", {"transformer": {}, "image_size": [720, 1280]}, "multiples of 32, not 720x1280"),
    ],
)
def test_a_mistake_is_named_before_anything_is_loaded(name, changes, message):
    with pytest.raises(UserError, match=message):
        open_objective(config_of(name, **changes))


@pytest.mark.parametrize("frames", [1, 3])
def test_a_given_first_frame_leaves_the_loss_and_an_image_is_never_given(frames):
    objective = open_objective(config_of("tiny-ti2v", class_dropout_prob=0))
    shape = BatchShape(400, 4 * frames - 3, 32, 32)
    objective.build([shape], True, ALONE)
    inputs = objective.prepare(objective.blank_batch(shape, with_vae=False), np.random.default_rng(0))
    weights = inputs["weights"].reshape(400, frames)
    given = inputs["x_mask"][:, 0] == 0
    assert given.mean() == pytest.approx(0.5 if frames > 1 else 0, abs=0.08) and inputs["x_mask"][:, 1:].all()
    assert not weights[given, 0].any() and np.allclose(weights.mean(1), 1)


def test_plan_needs_no_download_and_counts_sampling_too(script):
    report = json.loads(script("plan", "--json --cards 1 -c wan/2.1-t2v-1.3b-lora --image_size 480 832").out)
    assert report["encoders"] == [] and report["fits"] and 3 < report["sampling_gib"] < report["buckets"][0]["peak_gib"]
