"""Distribution matching on Gaussian data, where the teacher and the answer are known exactly.

The teacher knows N(1, 0.25) under the prompt and N(0.5, 0.25) under the negative one. Guided by 3, it is N(2, 0.25).
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from mindspore import nn, ops

from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.distillation import DistillationOptions
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.diffusion.loss import Denoiser, latent_field
from mindone_opensora.diffusion.matching import MatchingLoss, Origin, Phase
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import ZEROS
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.objectives.distillation import CRITIC, STUDENT, Distillation

SHAPE, DEVIATION, SAMPLERS = (64, 4, 1, 2, 2), 0.5, ("euler", "renoise")
NOISY = np.ones((SHAPE[0], 1), bool)


def flow(latents, times, mean, deviation=DEVIATION):
    """The mean of data minus noise, given the noisy latents."""
    level = np.reshape(times, (-1, 1, 1, 1, 1)) / 1000
    variance = ((1 - level) * deviation) ** 2 + level**2
    return mean - (level - (1 - level) * deviation**2) * (latents - (1 - level) * mean) / variance


def gaussian(mean, deviation=DEVIATION):
    return lambda latents, times, _: flow(latents, times, mean, deviation)


def origin(rng):
    return Origin(rng.standard_normal(SHAPE, np.float32), NOISY)


def moments_at_each_turn(phase, student):
    rng = np.random.default_rng(1)
    samples = [[phase.rollout(student, origin(rng), turn, rng)[1] for _ in range(40)] for turn in range(4)]
    return np.array([(np.mean(own), np.std(own)) for own in samples])


class AffineStudent:
    """Its estimate of the data is a * x + b, with an a and a b for each step."""

    def __init__(self, phase):
        self.levels, self.sampler = np.array(phase.sigmas), phase.schedule.sampler
        at_0, at_1 = (x + self.levels * flow(x, 1000 * self.levels, 1).ravel() for x in (0, 1))
        self.a, self.b = at_1 - at_0, at_0

    def __call__(self, latents, times, _):
        turn = np.abs(self.levels - times[0] / 1000).argmin()
        return (self.a[turn] * latents + self.b[turn] - latents) / self.levels[turn]

    def moments(self, turn):
        mean, deviation = 0, 1
        for a, b, now, later in zip(self.a[:turn], self.b, self.levels, self.levels[1:], strict=False):
            if self.sampler == "euler":
                slope = later / now + (1 - later / now) * a
                mean, deviation = slope * mean + (1 - later / now) * b, abs(slope) * deviation
            else:
                mean, deviation = (1 - later) * (a * mean + b), np.hypot((1 - later) * a * deviation, later)
        return self.a[turn] * mean + self.b[turn], abs(self.a[turn]) * deviation


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_with_the_exact_critic_every_step_reaches_the_guided_distribution(sampler):
    phase, rng, updates = Phase.whole(DistillationOptions(sampler=sampler).schedule()), np.random.default_rng(0), 6000
    student = AffineStudent(phase)
    assert student.moments(3) == pytest.approx((1, 0.14), abs=0.05)
    for update in range(updates):
        turn = phase.draw_turn(rng)
        inputs = phase.student_inputs(student, gaussian(*student.moments(turn)), gaussian(2), origin(rng), turn, rng)
        at_the_estimate = inputs["excess"] * inputs["jump"] / phase.sigmas[turn]
        rate = 0.2 * (1 - update / updates)
        student.a[turn] -= rate * (at_the_estimate * inputs["noisy"]).mean()
        student.b[turn] -= rate * at_the_estimate.mean()
    np.testing.assert_allclose(moments_at_each_turn(phase, student), [(2, 0.5)] * 4, atol=0.02)


class AffineNetwork(nn.Cell):
    """Adds a slope and an offset, linear in some features, to the teacher's flow. The host supplies both inputs."""

    KNOTS = np.linspace(0, 1, 12)
    FEATURES = 4 * len(KNOTS)

    def __init__(self, kernels):
        super().__init__()
        self.config = SimpleNamespace(latent_channels=SHAPE[1])
        self.block = nn.SequentialCell([Linear(self.FEATURES, 2, kernels, bias=False, draw=ZEROS)])

    def units(self):
        return [self.block]


class AffineDenoiser(Denoiser):
    def __init__(self, network):
        inputs = [latent_field("flow", SHAPE[1]), Field("features", "float32", ("B", network.FEATURES))]
        super().__init__(network, inputs)

    def predict(self, noisy, timestep, conditions):
        changes = self.network.block(conditions[1]).reshape(-1, 2, 1, 1, 1)
        return conditions[0] + changes[:, :1] * noisy + changes[:, 1:]


class OnGaussians(Distillation):
    """An affine critic could not tell the steps' samples apart, so it has other features for each of them."""

    turn = 0

    def _denoiser(self, shape):
        return AffineDenoiser(self.network)

    def conditions_of(self, batch):
        place = np.array([0, batch.micro.index])
        return {"latents": np.zeros(SHAPE, "f"), "x_mask": NOISY, "place": place, "mean": 1, "negative/mean": 0.5}

    def completed(self, role, inputs):
        levels, knots = inputs["timestep"] / 1000, AffineNetwork.KNOTS
        features = np.zeros((len(levels), 4, len(knots)))
        if role == STUDENT:
            features[:, np.abs(np.array(self.schedule.sigmas) - levels[0]).argmin(), 0] = 1
        else:
            features[:, self.turn] = np.maximum(1 - np.abs(levels[:, None] - knots) / knots[1], 0)
        own = {"flow": flow(inputs["noisy"], inputs["timestep"], inputs["mean"])}
        return inputs | own | {"features": features.reshape(len(levels), -1)}

    def predictor(self, role, conditions):
        def predict(noisy, timestep, x_mask):
            inputs = self.completed(role, conditions | {"noisy": noisy, "timestep": timestep})
            return Distillation.predictor(self, role, inputs)(noisy, timestep, x_mask)

        return predict

    def _inputs(self, name, role, update, prepared):
        return self.completed(role, super()._inputs(name, role, update, prepared))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [SAMPLERS[0], pytest.param(SAMPLERS[1], marks=pytest.mark.long)])
def test_with_a_learnt_critic_the_objective_reaches_it_too(sampler, monkeypatch, graph_mode):
    own = {"sampler": sampler, "lora_rank": 48, "lora_targets": ["0"], "use_recompute": False, "critic_updates": 3}
    own |= {"betas": [0, 0.99], "image_size": [16, 16], "num_frames": 1}
    layers = [*read_layers("wan/tiny-t2v"), *read_layers("distillation/base"), Layer("The test", own)]
    objective, draw_turn, updates = OnGaussians(config := resolve_training(layers)), Phase.draw_turn, 3000
    monkeypatch.setattr(loading, "build_network", lambda _, kernels, *more: AffineNetwork(kernels))
    monkeypatch.setattr(
        Phase, "draw_turn", lambda *given: setattr(objective, "turn", draw_turn(*given)) or objective.turn
    )
    steps = build_steps(config, objective, [shape := BatchShape(SHAPE[0], 1, 16, 16)], Topology(), None)
    batch = objective.blank_batch(shape, with_vae=False)
    for update in range(1, updates + 1):
        prepared = objective.prepare(replace(batch, micro=batch.micro._replace(index=update)), None)
        for name, step in steps.items():
            if step.trained.is_due(update):
                step.accumulate(step.trained.inputs_for(update, prepared))
                step.update((0.03 if name == CRITIC else 0.01) * (1 - update / updates))
    moments = moments_at_each_turn(objective.phases["denoiser"], objective.predictor(STUDENT, prepared))
    print(moments.round(3).tolist())
    np.testing.assert_allclose(moments, [(2, 0.5)] * 4, atol=0.04)


@pytest.mark.parametrize("phase", [0, 1])
def test_the_critics_target_gives_the_true_flow_for_either_expert(phase):
    """A high-noise student's sample has noise already. The usual target would be 38% too flat at a level of 0.93."""

    class AtOneLevel(Phase):
        def scored_shares(self):
            level = (0.93, 0.6)[phase]
            return (level / (5 - 4 * level),) * 2

    own, rng = AtOneLevel(*Phase.of_experts(DistillationOptions().schedule())[phase]), np.random.default_rng(0)
    data, noise = rng.standard_normal((2, 1, 1, 1, 1000, 1000), np.float32)
    sample = (1 - own.end) * (2 + DEVIATION * data) + own.end * noise
    latents, times, target = own.noised(sample, np.ones((1, 1), bool), rng)
    offset, at_one = (flow(x, times, 2).item() for x in (0, 1))
    assert np.polyfit(latents.ravel(), target.ravel(), 1) == pytest.approx((at_one - offset, offset), rel=0.01)


def test_each_expert_is_scored_on_its_own_side():
    high, low = Phase.of_experts(DistillationOptions().schedule())
    assert (high.sigmas, high.end, low.sigmas) == ((1, 0.9375), pytest.approx(5 / 6), pytest.approx((5 / 6, 0.625)))
    sample, rng = np.zeros((5000, 1, 1, 1, 1), "f"), np.random.default_rng(0)
    above, below = (phase.noised(sample, np.ones((5000, 1), bool), rng).times for phase in (high, low))
    assert [above.min(), above.max(), below.min(), below.max()] == pytest.approx([844.2, 980, 20, 833.3], abs=0.5)


def test_a_given_frame_stays_clean_and_counts_for_nothing():
    phase, rng, seen = Phase.whole(DistillationOptions(sampler="renoise").schedule()), np.random.default_rng(0), []
    start = Origin(rng.standard_normal((2, 1, 3, 2, 2), np.float32), np.array([[False, True, True]] * 2))

    def network(mean, on_the_given):
        def predict(latents, times, is_noisy):
            seen.append(latents[:, :, 0])
            return np.where(is_noisy[:, None, :, None, None], flow(latents, times, mean), on_the_given)

        return predict

    def excess(on_the_given):
        networks = [network(mean, on_the_given) for mean in (1, 1.5, 2)]
        inputs = phase.student_inputs(*networks, start, 3, np.random.default_rng(1))
        return inputs["excess"] * inputs["weights"]

    assert np.array_equal(excess(0), excess(100)) and excess(0)[:, :, 1:].all() and not excess(0)[:, :, 0].any()
    assert all(np.array_equal(frame, start.latents[:, :, 0]) for frame in seen)


def test_the_losss_gradient_at_the_sample_is_the_excess(graph_mode):
    class Identity(Denoiser):
        def predict(self, noisy, timestep, conditions):
            return noisy

    class Gradient(nn.Cell):
        def __init__(self, loss):
            super().__init__()
            self.differentiate = ops.value_and_grad(loss, 3, has_aux=True)

        def construct(self, *inputs):
            return self.differentiate(*inputs)

    loss = MatchingLoss(Identity(SimpleNamespace(config=SimpleNamespace(latent_channels=SHAPE[1])), ()))
    excess, noisy = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    ones = np.ones((SHAPE[0], 1, 1, 1, 1))
    inputs = {"excess": excess, "jump": 0.6 * ones, "weights": ones, "noisy": noisy, "timestep": ones.ravel()}
    (value, _), gradient = Graph(Gradient(loss), loss.inputs, dynamic=False)(inputs)
    assert to_array(value) == pytest.approx(np.mean(excess**2) / 2, rel=1e-5)
    np.testing.assert_allclose(to_array(gradient), 0.6 * excess / excess.size, rtol=1e-5)
