import numpy as np
import pytest

from mindone_opensora.backend.graph import to_array
from mindone_opensora.config.schema import OptimizerConfig
from mindone_opensora.diffusion.loss import loss_inputs
from mindone_opensora.diffusion.process import shift_times
from mindone_opensora.diffusion.solvers import SOLVERS, Problem, Schedule
from mindone_opensora.diffusion.times import FlowTimes
from mindone_opensora.families.opensora import v1_2
from mindone_opensora.families.opensora.stdit3 import STDiT3, STDiT3Config
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.training.schedule import learning_rates
from tests.parity.networks import guided_by_null_caption, network_of, training_graph
from tests.reference_cases import assert_close, each_case

pytestmark = pytest.mark.usefixtures("graph_mode")
PROCESS = v1_2.OpenSoraV12.process


def shift_ratios(case):
    sizes = zip(*(case.tensors[f"in.{name}"] for name in ("num_frames", "height", "width")), strict=True)
    ratios = np.array([v1_2.shift_ratio(int(frames), height, width) for frames, height, width in sizes])
    return ratios if case["scheduler"].get("use_timestep_transform") else np.ones_like(ratios)


def conditions(case):
    return {name: case.tensors[f"in.{name}"] for name in ("y", "mask", "fps", "height", "width")}


@each_case("rflow", having="t")
def test_time_shift(case):
    for entry in case["cases"]:
        if 1 < entry["num_frames"] < 17:
            continue  # upstream gives 0 or NaN; see the next test
        ratio = v1_2.shift_ratio(entry["num_frames"], entry["height"], entry["width"], entry["scale"])
        assert_close(shift_times(np.array(case["t"]), ratio), entry["out"], 1e-5)


@pytest.mark.parametrize("frames", range(1, 34))
def test_time_shift_is_finite_and_spread_below_17_frames_too(frames):
    times = shift_times(np.linspace(0, 1000, 11), v1_2.shift_ratio(frames, 240, 426))
    assert times[0] == 0 and times[-1] == 1000
    assert np.diff(times).min() > 40
    latent_frames = {1: 1, 4: 1, 5: 2, 16: 4, 17: 5, 33: 5}.get(frames)
    if latent_frames:
        assert v1_2.shift_ratio(frames, 512, 512) == pytest.approx(latent_frames**0.5)


@each_case("rflow", "rflow_add_noise")
def test_add_noise(case):
    noisy = PROCESS.add_noise(*(case.tensors[f"in.{name}"] for name in ("x_start", "noise", "t")))
    assert_close(noisy, case.tensors["out.x_t"], 1e-6)


@each_case("rflow", having="quantile_levels")
def test_logit_normal_times(case):
    for entry in case["cases"]:
        shares = FlowTimes("logit-normal", entry["loc"], entry["scale"]).draw(np.random.default_rng(0), 10**6) / 1000
        found = [shares.mean(), shares.std(), *np.quantile(shares, case["quantile_levels"])]
        assert found == pytest.approx([entry["mean"], entry["std"], *entry["quantiles"]], abs=3e-3)


@each_case("rflow", having="warmup_steps")
def test_warm_up(case):
    config = OptimizerConfig(start_learning_rate=case["base_lr"], warmup_steps=case["warmup_steps"])
    rate = learning_rates(config, len(case["lr"]))
    assert [rate(step) for step in range(len(case["lr"]))] == pytest.approx(case["lr"], rel=1e-9)


@pytest.mark.slow
@each_case("rflow", "rflow_train")
def test_loss_and_gradients(case):
    graph, names = training_graph(network_of(case, STDiT3Config, STDiT3))
    data = case.tensors
    batch, _, frames = data["in.x_start"].shape[:3]
    scale = case["scheduler"].get("transform_scale", 1.0)
    times = shift_times(1000 * data["in.u"], scale * shift_ratios(case))
    assert_close(times, data["mid.t"], 1e-5)
    drawn = {
        "latents": data["in.x_start"],
        "noise": data["in.noise"],
        "timestep": times,
        "x_mask": data.get("in.x_mask", np.ones((batch, frames))),
        "dropped": data.get("in.caption_drop", np.zeros(batch)),
    }
    (loss, by_sample), gradients = graph(loss_inputs(PROCESS, conditions(case) | drawn))
    assert_close(by_sample, data["out.loss"])
    assert_close(to_array(loss).reshape(1), data["out.loss_mean"])
    gradients = dict(zip(names, map(to_array, gradients), strict=True))
    for key in (key for key in data if key.startswith("grad.")):
        assert_close(gradients[key.removeprefix("grad.")], data[key], 1e-3, 1e-6, key)
    norms = {name: np.linalg.norm(gradient.astype(np.float64)) for name, gradient in gradients.items()}
    assert norms.keys() == case["grad_l2_norms"].keys()
    for name, expected in case["grad_l2_norms"].items():
        allowed = max(1e-3 * expected, 1e-6) + case.allowance(f"grad_l2_norms.{name}")[0]
        assert norms[name] == pytest.approx(expected, abs=allowed), name
    assert_close([np.linalg.norm(list(norms.values()))], data["out.grad_global_norm"], 1e-3)


def sampling_times(case, family):
    """Return [steps + 1, B]. No option rounds the times before their shift, as one of upstream's does."""
    scheduler, columns = case["scheduler"], []
    for sizes in zip(*(case.tensors[f"in.{name}"] for name in ("num_frames", "height", "width")), strict=True):
        settings = SampleSettings(*map(int, sizes), steps=scheduler["num_sampling_steps"], shift_times=False)
        if not scheduler.get("use_discrete_timesteps"):
            settings = settings._replace(shift_times=scheduler.get("use_timestep_transform", False))
        schedule = family.schedule(settings)
        columns.append(np.append(schedule.times, schedule.ends[-1]))
    times = np.stack(columns, 1)
    return shift_times(np.round(times), shift_ratios(case)) if scheduler.get("use_discrete_timesteps") else times


@pytest.mark.slow
@each_case("rflow", "rflow_sample")
def test_sampling_trajectory(case):
    model = network_of(case, STDiT3Config, STDiT3)
    data, scheduler = case.tensors, case["scheduler"]
    start = data["in.z"]
    family = v1_2.OpenSoraV12(model.config, text=None, vae=None)
    times = sampling_times(case, family)
    assert_close(times[:-1], data["mid.timesteps"], 1e-5)
    velocity = guided_by_null_caption(model, conditions(case), scheduler["cfg_scale"])
    edit_ratios = data.get("in.frame_mask", np.ones((len(start), start.shape[2])))
    problem = Problem(velocity, family.process, start, edit_ratios, lambda _, step: data["in.step_noise"][step])
    steps = list(SOLVERS["rflow"](problem, Schedule.through(times)))
    assert_close([step.model_input for step in steps], data["mid.model_inputs"], 2e-4)
    assert_close(steps[-1].latents, data["out.z"], 2e-4)
    if "mid.x_masks" in data:
        assert np.array_equal([step.active for step in steps], data["mid.x_masks"])
    kept = edit_ratios == 0
    assert np.array_equal(steps[-1].latents.swapaxes(1, 2)[kept], start.swapaxes(1, 2)[kept])
