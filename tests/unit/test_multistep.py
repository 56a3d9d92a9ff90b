"""The solver of `fast` on normal distributions and mixtures of them, whose flows are known exactly."""

import numpy as np
import pytest

from mindone_opensora.diffusion.multistep import fast_steps, multistep, spaced_times
from mindone_opensora.diffusion.process import RectifiedFlow
from mindone_opensora.diffusion.solvers import Problem, Schedule, euler
from mindone_opensora.families.cogvideox.schedule import SchedulerConfig
from mindone_opensora.families.opensora import iddpm

MEAN, DEVIATION = 0.7, 0.5
NOISE = np.random.default_rng(0).standard_normal((2, 4, 3, 2, 2), np.float32)
ALL = np.ones((2, 3))
PROCESSES = {
    "flow": RectifiedFlow(3.0),
    "noise": iddpm.PROCESS,
    "velocity": SchedulerConfig().process(),
}


def ideal(process, mean=MEAN):
    def predict(latents, times, noisy):
        signal, noise = process.mixture(float(times[0]))
        standard = (latents - signal * mean) / ((signal * DEVIATION) ** 2 + noise**2)
        data, epsilon = mean + signal * DEVIATION**2 * standard, noise * standard
        if isinstance(process, RectifiedFlow):
            return data - epsilon
        return {"noise": epsilon, "velocity": signal * epsilon - noise * data}[process.predicts]

    return predict


def solved(process, steps, predict=None, ratios=ALL, boundary=None):
    times = spaced_times(process, steps, boundary)
    problem = Problem(predict or ideal(process), process, NOISE, ratios, lambda *_: -NOISE)
    return list(multistep(problem, times, boundary))


def error(process, latents):
    signal, noise = process.mixture(float(process.times_at(np.array(1.0))))
    return np.abs(latents - MEAN - DEVIATION * (NOISE - signal * MEAN) / np.hypot(signal * DEVIATION, noise)).max()


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_it_converges_at_second_order_or_better(process):
    coarse, fine = (solved(process, steps)[-1].latents for steps in (16, 64))
    assert fine.dtype == np.float32 and error(process, fine) < min(error(process, coarse) / 10, 1e-3)


def test_it_is_nearer_than_euler_in_twice_the_steps():
    process = PROCESSES["flow"]
    schedule = Schedule.through(process.times_at(np.linspace(1, 0, 31)))
    *_, plain = euler(Problem(ideal(process), process, NOISE, ALL, None), schedule)
    assert error(process, solved(process, fast_steps(30))[-1].latents) < error(process, plain.latents) / 2


def guided_mixture(guidance):
    """The exact flow of 16 normal distributions, steered towards the four that a prompt describes."""
    means, deviation = np.random.default_rng(1).normal(0, 0.5, (16, 4)), 0.2

    def flow(points, level, means):
        variance = ((1 - level) * deviation) ** 2 + level**2
        offsets = points[:, None] - (1 - level) * means
        logits = -np.square(offsets).sum(2, keepdims=True) / (2 * variance)
        shares = np.exp(logits - logits.max(1, keepdims=True))
        flows = means + ((1 - level) * deviation**2 - level) * offsets / variance
        return (shares * flows).sum(1) / shares.sum(1)

    def predict(latents, times, noisy):
        prompted, free = (flow(latents[:, :, 0, 0, 0], float(times[0]) / 1000, each) for each in (means[:4], means))
        return (free + guidance * (prompted - free)).reshape(latents.shape)

    return predict


def ends(predict, noise, steps, fast):
    process = RectifiedFlow()
    problem = Problem(predict, process, noise, np.ones((len(noise), 1)), None)
    if fast:
        *_, last = multistep(problem, spaced_times(process, steps))
    else:
        *_, last = euler(problem, Schedule.through(process.times_at(np.linspace(1, 0, steps + 1))))
    return last.latents.reshape(len(noise), -1)


@pytest.mark.parametrize("guidance", [1.5, 5, 7])
def test_under_guidance_the_median_and_the_worst_tenth_are_nearer_than_with_euler_at_its_cost(guidance):
    predict, noise = guided_mixture(guidance), np.random.default_rng(2).standard_normal((100, 4, 1, 1, 1))
    converged = ends(predict, noise, 1000, fast=False)
    fast, plain = (
        np.quantile(np.linalg.norm(ends(predict, noise, fast_steps(30), fast) - converged, axis=1), [0.5, 0.9])
        for fast in (True, False)
    )
    assert (fast < plain).all()


def test_a_flow_as_stiff_as_euler_can_bear_dies_away():
    """The demo's model pulls with a rate of 10 to 20 at guidance 7. Even steps of 1/15 let Euler bear 30."""
    process, times = RectifiedFlow(), np.linspace(1000, 0, 15, endpoint=False)
    *_, last = multistep(Problem(lambda latents, *_: -20 * latents, process, NOISE, ALL, None), times)
    assert np.abs(last.latents).max() < 0.1 * np.abs(NOISE).max()


def test_no_step_spans_two_experts():
    process = PROCESSES["flow"]
    high, low = ideal(process), ideal(process, mean=-2)

    def experts(latents, times, noisy):
        return (low if times[0] < 600 else high)(latents, times, noisy)

    converged, aware, unaware = (
        solved(process, steps, experts, boundary=boundary)[-1].latents
        for steps, boundary in ((2000, None), (fast_steps(50), 600), (fast_steps(50), None))
    )
    assert np.abs(aware - converged).max() < min(0.02, np.abs(unaware - converged).max() / 2)


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_a_reference_is_kept_or_joins_in_at_its_edit_ratio(process):
    steps = solved(process, 18, ratios=np.array([[0, 0.5, 1]] * 2))
    assert np.array_equal(steps[-1].latents[:, :, 0], NOISE[:, :, 0])
    assert [step.active[0, 1] for step in steps] == list(spaced_times(process, 18) <= 500)
    assert np.array_equal(steps[-1].latents[:, :, 2], solved(process, 18)[-1].latents[:, :, 2])
    time = float(spaced_times(process, 18)[spaced_times(process, 18) <= 500][0])
    signal, noise = process.mixture(time)
    standard = ((signal - noise) * NOISE - signal * MEAN) / np.hypot(signal * DEVIATION, noise)
    np.testing.assert_allclose(steps[-1].latents[:, :, 1], (MEAN + DEVIATION * standard)[:, :, 1], atol=0.05)


def test_a_model_of_few_steps_keeps_them():
    assert [fast_steps(steps) for steps in (1, 4, 20, 30, 50, 100)] == [1, 4, 10, 15, 25, 50]
    assert np.isfinite(solved(PROCESSES["flow"], 1, boundary=600)[-1].latents).all()


def test_a_flow_is_shifted_by_at_least_2():
    none, usual, strong = (spaced_times(RectifiedFlow(shift), 11) for shift in (1, 2, 12))
    np.testing.assert_allclose(none, usual, rtol=1e-5)
    assert (strong[1:] > usual[1:]).all()
