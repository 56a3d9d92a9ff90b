"""Distilled weights are sampled on the levels that they were made for, unless the user says otherwise."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindone_opensora import UserError
from mindone_opensora.commands.convert import convert
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.diffusion.process import RectifiedFlow
from mindone_opensora.diffusion.solvers import Problem, Schedule, renoise
from mindone_opensora.families.opensora import stdit2, stdit3
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.weights.distilled import few_steps_of
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights
from tests.everyday import PIPELINE, odd_lora, pair_of_experts
from tests.small_models import ENCODERS, write_model

LIGHTX2V = (1, 0.9375, 5 / 6, 0.625)
SPEED_UP = "lightx2v_T2V_14B_cfg_step_distill_v2_lora_rank64_bf16.safetensors"


def config_of(**options):
    return resolve(SampleConfig, [Layer("The test", json.loads(json.dumps(options, default=str)))])


def settings_of(ckpt_path=PIPELINE, **options):
    config = config_of(ckpt_path=ckpt_path, captions=["a"], image_size=[32, 32], num_frames=1, **options)
    return Generation(open_generator(config), config).settings


@pytest.fixture(scope="module")
def speed_up(tmp_path_factory):
    return odd_lora(tmp_path_factory.mktemp("loras") / SPEED_UP)


@pytest.mark.parametrize(
    ("name", "levels", "sampler"),
    [
        ("lightx2v", LIGHTX2V, "euler"),
        ("Lightning", LIGHTX2V, "euler"),
        ("self_forcing", LIGHTX2V, "renoise"),
        ("FastWan", (1, 0.757, 0.522), "renoise"),
        ("causvid", (1, 0.757, 0.522), "renoise"),
        ("rCM", (80 / 81, 0.93378, 0.85290, 0.60898), "renoise"),
    ],
)
def test_a_name_gives_its_makers_levels_without_guidance(name, levels, sampler):
    settings = settings_of(sigmas=name)
    assert settings.sigmas == pytest.approx(levels, abs=1e-5)
    assert (settings.sampler, settings.steps, settings.is_guided) == (sampler, len(levels), False)


@pytest.mark.parametrize(
    "typed",
    [["1", ".75", "0.5"], ["1,0.75,0.5"], ["[1.0,", "0.75,", "0.5,", "0.0]"], ["1，0.75，0.5"], ["1", "0,75", "0,5"]],
)
def test_levels_are_read_as_people_paste_them(script, typed):
    assert "sigmas: [1.0, 0.75, 0.5]" in script("sample", "--print_config --sigmas", *typed).out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigmas": [1000, 750]}, "divide them by 1000"),
        ({"sigmas": [0.5, 1]}, "lower than the one before"),
        ({"sigmas": ["nan"]}, "between 0 and 1"),
        ({"sigmas": []}, "it needs 1 to"),
        ({"sigmas": "turbo"}, "one of lightx2v"),
        ({"sigmas": [1, 0.5], "sampling_steps": 4}, "there are 2 sigmas"),
        ({"sigmas": "lightx2v", "sampler": "unipc"}, "Use euler or renoise"),
        ({"sigmas": "lightx2v", "fast": True}, "Leave out fast"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        settings_of(**options)


def test_levels_alone_leave_an_ordinary_model_its_guidance():
    settings = settings_of(sigmas=[1, 0.5])
    assert (settings.sigmas, settings.sampler, settings.steps, settings.guidance) == ((1, 0.5), "euler", 2, 5)


def test_every_flow_takes_levels_and_no_other_model(tmp_path):
    assert (
        settings_of(write_model(stdit3.PRESETS, tmp_path / "flow"), sigmas="fastwan", **ENCODERS).sampler == "renoise"
    )
    with pytest.raises(UserError, match="Only a flow"):
        settings_of(write_model(stdit2.PRESETS, tmp_path / "other"), sigmas=[1, 0.5], **ENCODERS)


def test_a_speed_up_lora_brings_its_schedule_and_the_users_options_go_first(speed_up, caplog):
    def chosen(**options):
        settings = settings_of(lora_path=speed_up, **options)
        return settings.sampler, settings.steps, settings.guidance, settings.sigmas and pytest.approx(settings.sigmas)

    with caplog.at_level(logging.WARNING, "mindone_opensora"):
        assert chosen(sampling_steps=4, flow_shift=5) == ("euler", 4, 1, LIGHTX2V)
        assert chosen() == ("euler", 4, 1, LIGHTX2V)
        assert chosen(guidance_scale=2) == ("euler", 4, 2, LIGHTX2V)
        assert "change that" not in caplog.text
        assert chosen(sampling_steps=2, flow_shift=3) == ("euler", 2, 1, (1, 0.75))
        assert "change that" in caplog.text
    assert chosen(sampler="unipc") == ("unipc", 4, 1, None)
    assert chosen(sigmas=[1, 0.5]) == ("euler", 2, 1, (1, 0.5))
    assert chosen(sigmas=None) == chosen(lora_strength=0) == ("unipc", 50, 5, None)
    with pytest.raises(UserError, match="are distilled, and fast"):
        chosen(fast=True)


def test_the_schedule_outlasts_other_loras_a_merge_and_a_new_name(speed_up, tmp_path):
    style = odd_lora(tmp_path / "style.safetensors", 1)
    convert(str(PIPELINE), tmp_path / "merged", lora_path=[speed_up, style])
    for options in ({"lora_path": [speed_up, style]}, {"ckpt_path": tmp_path / "merged", "model_path": PIPELINE}):
        assert settings_of(**options).sigmas == pytest.approx(LIGHTX2V)
    assert settings_of(lora_path=style).sigmas is None


def test_two_experts_get_half_of_the_steps_each_if_both_are_distilled(speed_up, tmp_path, caplog):
    pair = pair_of_experts(tmp_path / "pair")

    def experts(**options):
        settings = settings_of(pair, **options)
        return [settings.expert_at(float(np.float32(1000 * level))) for level in settings.sigmas], settings.is_guided

    assert experts(lora_path=speed_up, lora_path_2=speed_up) == ([0, 0, 1, 1], False)
    assert experts(sigmas="lightx2v", sampling_steps=6) == ([0, 0, 0, 1, 1, 1], False)
    assert experts(sigmas="lightx2v", boundary_ratio=0.95) == ([0, 1, 1, 1], False)
    assert experts(sigmas=LIGHTX2V) == ([0, 0, 0, 0], True)  # on the pipeline's own boundary
    with caplog.at_level(logging.WARNING, "mindone_opensora"):
        assert settings_of(pair, lora_path=speed_up).sigmas is None
    assert "The low-noise expert is not distilled" in caplog.text


@pytest.mark.parametrize(
    ("name", "as_a_lora", "as_a_model"),
    [
        (SPEED_UP, "lightx2v", "lightx2v"),
        ("wan2.2_i2v_A14b_high_noise_lightx2v_4step.safetensors", "lightx2v", "lightx2v"),
        ("wan2.2_t2v_lightx2v_4steps_lora_v1.1_low_noise.safetensors", "lightx2v", "lightx2v"),
        ("lightx2v/Wan2.1-T2V-14B-StepDistill-CfgDistill/distill_model.safetensors", None, "lightx2v"),
        ("lightx2v/Wan2.1-I2V-14B-720P-Lightx2v", "lightx2v", None),
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1/high_noise_model.safetensors", "lightning", None),
        ("Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16.safetensors", "lightning", "lightning"),
        ("Wan21_CausVid_14B_T2V_lora_rank32_v2.safetensors", "causvid", None),
        ("FastWan_T2V_14B_480p_lora_rank_128_bf16.safetensors", "fastwan", None),
        ("FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers/transformer", "fastwan", "fastwan"),
        ("Wan_2_1_T2V_14B_480p_rCM_lora_average_rank_83_bf16.safetensors", "rcm", "rcm"),
        ("lightning_storm.safetensors", None, None),
        ("breakfast_wand.safetensors", None, None),
        ("/data/LightX2V/loras/my_style.safetensors", None, None),
    ],
)
def test_published_weights_are_known_by_their_names(name, as_a_lora, as_a_model):
    shapes = open_weights(PIPELINE / "transformer").shapes
    weights = Weights(name, shapes, {}.__getitem__)
    found = [few_steps_of(weights, adapts) for adapts in (recognise(shapes), None)]
    assert [each and each.name for each in found] == [as_a_lora, as_a_model]
    ours = Weights(name, shapes, {}.__getitem__, {"sampling_defaults": {"fps": 16}})
    assert few_steps_of(ours, recognise(shapes)) is None


def test_a_damaged_schedule_names_its_file(tmp_path):
    tensors = {"blocks.0.attn1.to_q.lora_A.weight": np.ones((1, 36), "f")}
    tensors["blocks.0.attn1.to_q.lora_B.weight"] = np.ones((36, 1), "f")
    note = {"format": 1, "config": {"few_steps": {"name": "student", "sigmas": [0.5, 1]}}, "ema": None}
    save_file(tensors, path := Path(tmp_path, "mine.safetensors"), {"mindone_opensora": json.dumps(note)})
    with pytest.raises(UserError, match=r"schedule in .*mine.safetensors is damaged"):
        settings_of(lora_path=path)


def test_renoise_puts_new_noise_on_each_estimate_and_leaves_a_given_frame():
    start, times = np.full((1, 1, 2, 1, 1), 4, np.float32), []

    def predict(latents, time, is_noisy):
        times.append(time[0])
        return np.ones_like(latents)

    problem = Problem(predict, RectifiedFlow(), start, np.array([[0, 1]]), lambda _, step: start * 0 + 10 + step)
    steps = [step.latents.ravel().tolist() for step in renoise(problem, Schedule.of_levels((1, 0.5, 0.25)))]
    assert times == [1000, 500, 250]
    assert steps == [[4, 0.5 * 5 + 0.5 * 10], [4, 0.75 * 8 + 0.25 * 11], [4, 8.75 + 0.25]]
