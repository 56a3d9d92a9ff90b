"""STDiT2 and its process against Open-Sora 1.1."""

import json

import numpy as np
import pytest
from mindspore import Tensor

from mindone_opensora.backend.graph import to_array
from mindone_opensora.diffusion.loss import loss_inputs
from mindone_opensora.diffusion.solvers import SOLVERS, Posterior, Problem
from mindone_opensora.families.opensora import iddpm
from mindone_opensora.families.opensora.stdit2 import STDiT2, STDiT2Config
from mindone_opensora.families.opensora.v1_1 import OpenSoraV11
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.request import SampleSettings
from tests.parity.networks import guided_by_null_caption, inputs_of, network_of, training_graph
from tests.reference_cases import BUNDLED, assert_close, each_case

pytestmark = pytest.mark.usefixtures("graph_mode")
CONDITIONS = ("y", "mask", "num_frames", "height", "width", "ar", "fps")


def conditions(case):
    return {name: case.tensors[f"in.{name}"] for name in CONDITIONS}


@pytest.mark.slow
@each_case("stdit2", "stdit2_forward")
def test_forward(case):
    model = network_of(case, STDiT2Config, STDiT2)
    assert_close(model(**inputs_of(case, "x", "timestep", "x_mask", *CONDITIONS)), case.tensors["out.output"])


def test_the_default_size_has_the_released_tensors():
    manifest = json.loads((BUNDLED / "manifests/stdit2_xl2.json").read_text())
    assert loading.network_shapes(loading.described_network("STDiT2", {})) == {
        name: tuple(shape) for name, shape in manifest.items()
    }


def process_and_schedule(steps):
    family, settings = OpenSoraV11(STDiT2Config(), text=None, vae=None), SampleSettings(1, 8, 8, steps=steps)
    return family.sampling_process(settings), family.schedule(settings)


def under_upstreams_names(posterior):
    return {
        "betas": np.exp(posterior.most_log_variance),
        "alphas_cumprod": posterior.kept,
        "posterior_log_variance_clipped": posterior.least_log_variance,
        "posterior_mean_coef1": posterior.clean_weight,
        "posterior_mean_coef2": posterior.noisy_weight,
    }


@each_case("iddpm", "iddpm_schedule")
def test_schedule(case):
    for steps, expected in case["timestep_maps"].items():
        assert iddpm.schedule(int(steps)).times[::-1].tolist() == expected
    for key, expected in case.tensors.items():
        _, steps, name = key.split(".")
        process, schedule = process_and_schedule(int(steps))
        posterior = Posterior.of(process.mixture(schedule.times[::-1])[0] ** 2)
        assert_close(under_upstreams_names(posterior)[name], expected, 1e-5, name=key)
        if int(steps) == iddpm.TRAINING_STEPS:
            assert_close(under_upstreams_names(iddpm.POSTERIOR)[name], expected, 1e-5, name=f"{key} in training")


@each_case("iddpm", "iddpm_likelihood")
def test_likelihood(case):
    arguments = (Tensor(case.tensors[f"in.{name}"]) for name in ("x", "mean", "log_variance"))
    assert_close(iddpm.log_likelihood(*arguments), case.tensors["out.log_p"])


@pytest.mark.slow
@each_case("iddpm", "iddpm_train")
def test_loss_and_gradients(case):
    graph, names = training_graph(network_of(case, STDiT2Config, STDiT2), iddpm.VarianceTerm)
    data = case.tensors
    batch, _, frames = data["in.x_start"].shape[:3]
    drawn = {"latents": data["in.x_start"], "noise": data["in.noise"], "timestep": data["in.t"]}
    masks = {"x_mask": data.get("in.x_mask", np.ones((batch, frames))), "dropped": np.zeros(batch)}
    (loss, details), gradients = graph(loss_inputs(OpenSoraV11.process, conditions(case) | drawn | masks))
    means, mse, bound = np.split(to_array(details), [2, 2 + batch])
    assert_close(mse, data["out.mse"])
    for last_step, tolerance in ((False, 1e-4), (True, 5e-2)):  # at t = 0 fp32 saturates, upstream too
        if (chosen := (data["in.t"] == 0) == last_step).any():
            assert_close(bound[chosen], data["out.vb"][chosen], tolerance)
    assert [*means, to_array(loss)] == pytest.approx([mse.mean(), bound.mean(), (mse + bound).mean()], rel=1e-5)
    gradients = dict(zip(names, map(to_array, gradients), strict=True))
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    for key in (key for key in data if key.startswith("grad.")):
        assert_close(gradients[key.removeprefix("grad.")], data[key], 1e-3, 1e-6, key)


@pytest.mark.slow
@each_case("iddpm", "iddpm_sample")
def test_sampling_trajectory(case):
    data, scheduler = case.tensors, case["scheduler"]
    model, start = network_of(case, STDiT2Config, STDiT2), data["in.z"]
    guided = guided_by_null_caption(model, conditions(case), scheduler["cfg_scale"], scheduler.get("cfg_channel"))
    count, ratios = scheduler["num_sampling_steps"], data.get("in.frame_mask", np.ones((len(start), start.shape[2])))
    process, schedule = process_and_schedule(count)

    def noise(stream, step):
        return data[("in.edit_noise", "in.step_noise")[stream]][step]

    steps = list(SOLVERS["ddpm"](Problem(guided, process, start, ratios, noise), schedule))
    assert schedule.times.tolist() == data["mid.timesteps"].tolist()
    for step, expected in zip(steps, data["mid.model_inputs"], strict=True):
        assert_close(step.model_input, expected, 2e-4)
    assert_close(steps[-1].latents, data["out.z"], 2e-4)
    if "mid.x_masks" in data:
        assert np.array_equal([step.active for step in steps], data["mid.x_masks"])


@pytest.mark.parametrize("count", [2, 7, 50])
def test_ddim_stays_on_the_line_between_the_data_and_its_first_noise(count):
    clean, noise = np.random.default_rng(0).standard_normal((2, 1, 4, 2, 3, 3)).astype(np.float32)
    left = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))

    def at(time):
        return np.sqrt(left[int(time)]) * clean + np.sqrt(1 - left[int(time)]) * noise

    def exact(latents, times, active):
        assert_close(latents, at(times[0]), 1e-3)
        return np.concatenate([noise, noise], 1)

    process, schedule = process_and_schedule(count)
    *_, last = SOLVERS["ddim"](Problem(exact, process, at(999), np.ones((1, 2)), None), schedule)
    assert_close(last.latents, clean, 1e-2)
