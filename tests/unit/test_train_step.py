"""The update's arithmetic, on a model small enough to differentiate by hand."""

import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from mindone_opensora.backend.graph import Field, to_array
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.config.schema import OptimizerConfig, ShardingConfig
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import ONES, parameter
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import EVERYTHING
from mindone_opensora.training.objectives.objective import Trained
from mindone_opensora.training.schedule import LossScale, learning_rates
from mindone_opensora.training.step import TrainStep, whole_reader

pytestmark = pytest.mark.usefixtures("graph_mode")
BETAS, EPS, DECAY, RATE, EMA = (0.8, 0.95), 1e-3, 0.3, 0.05, 0.2  # the warm-up reaches this decay at update 3


class SquaredOutput(nn.Cell):
    def __init__(self, layer):
        super().__init__(auto_prefix=False)
        self.layer = layer

    def construct(self, x):
        by_sample = (self.layer(x) ** 2).sum(1)
        return by_sample.mean(), by_sample


def make_step(offload=False, **optimizer):
    layer = Linear(3, 2, PORTABLE)
    trained = Trained(
        SquaredOutput(layer), (Field("x", "float32", ("B", 3)),), layer, loading.random_weights(layer, 0), {}
    )
    settings = {"betas": BETAS, "optim_eps": EPS, "weight_decay": DECAY, "ema_decay": EMA, **optimizer}
    step = TrainStep(
        trained,
        OptimizerConfig.model_validate(settings),
        ShardingConfig(offload_optimizer=offload),
        ALONE,
        kept=EVERYTHING,
        dynamic=True,
    )
    step.load({"weights": whole_reader(trained.start)})
    return step


def state(step, slot):
    return {piece.name: read().copy() for piece, read in step.pieces(slot)}


@pytest.mark.parametrize("offload", [False, True])
def test_adamw_clipping_accumulation_loss_scale_and_ema(offload):
    step = make_step(offload, max_grad_norm=2.0, init_loss_scale=1024)
    weights = {name: step.trained.start.read(name).astype(np.float64) for name in ("weight", "bias")}
    mean, square, average = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0), dict(weights)
    rng, clipped = np.random.default_rng(0), []
    for number, size in enumerate((3.0, 0.1, 2.0, 0.2), 1):
        batches = [size * rng.standard_normal((rows, 3)) for rows in (2, 5)]
        outputs = [x @ weights["weight"].T + weights["bias"] for x in batches]
        gradient = {
            "weight": np.mean([2 * y.T @ x / len(x) for x, y in zip(batches, outputs, strict=True)], 0),
            "bias": np.mean([2 * y.mean(0) for y in outputs], 0),
        }
        norm = math.sqrt(sum((value**2).sum() for value in gradient.values()))
        clipped.append(norm > 2)
        for name, value in gradient.items():
            value = value * min(1, 2 / norm)
            mean[name] = BETAS[0] * mean[name] + (1 - BETAS[0]) * value
            square[name] = BETAS[1] * square[name] + (1 - BETAS[1]) * value**2
            direction = mean[name] / (1 - BETAS[0] ** number) / (np.sqrt(square[name] / (1 - BETAS[1] ** number)) + EPS)
            weights[name] = weights[name] * (1 - RATE * DECAY * (name == "weight")) - RATE * direction
            decay = min(EMA, number / (number + 9))
            average[name] = decay * average[name] + (1 - decay) * weights[name]

        for x in batches:
            step.accumulate({"x": x})
        outcome = step.update(RATE)
        assert outcome.grad_norm == pytest.approx(norm, rel=1e-5)
        assert outcome.losses == pytest.approx([(y**2).sum(1).mean() for y in outputs], rel=1e-5)
    assert clipped == [True, False, True, False]
    for name, expected in weights.items():
        np.testing.assert_allclose(to_array(getattr(step.trained.network, name)), expected, atol=1e-6)
        np.testing.assert_allclose(state(step, "ema")[name], average[name].ravel(), atol=1e-6)


def test_an_overflow_changes_nothing_but_the_loss_scale():
    step = make_step(loss_scaler_type="dynamic")
    step.accumulate({"x": np.ones((2, 3))})
    step.update(RATE)
    before = [state(step, slot) for slot in step.slots]
    step.accumulate({"x": np.full((2, 3), np.inf)})
    assert not math.isfinite(step.update(RATE).grad_norm)
    np.testing.assert_equal([state(step, slot) for slot in step.slots], before)
    assert (step.updates, step.loss_scale.value) == (1, 32768)


def test_only_a_dynamic_loss_scale_is_carried_over_a_resume():
    resumed = make_step(loss_scaler_type="dynamic")
    resumed.restore(make_step().record())
    assert resumed.loss_scale.value == 65536
    resumed.restore(make_step(loss_scaler_type="dynamic", init_loss_scale=64).record())
    assert resumed.loss_scale.value == 64


def test_master_weights_keep_updates_that_half_precision_would_round_away():
    class Scaled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.gain = parameter((4,), ms.float16, ONES)

        def construct(self, x):
            values = self.gain.astype(ms.float32) * x
            return values.sum(), values

    cell = Scaled()
    trained = Trained(cell, (Field("x", "float32", (4,)),), cell, loading.random_weights(cell, 0), {})
    step = TrainStep(
        trained, OptimizerConfig(init_loss_scale=8), ShardingConfig(), ALONE, kept=EVERYTHING, dynamic=False
    )
    step.load({"weights": whole_reader(trained.start)})
    for _ in range(100):
        step.accumulate({"x": np.ones(4)})
        step.update(1e-4)  # fp16 has steps of 5e-4 just below 1
    np.testing.assert_allclose(state(step, "weights")["gain"], 0.99, atol=1e-5)
    np.testing.assert_allclose(to_array(cell.gain), 0.99, atol=3e-4)


def test_a_dynamic_loss_scale_backs_off_and_recovers():
    scale, seen = LossScale.from_config(OptimizerConfig(scale_window=2), fp16=True), []
    for finite in (False, True, False, True, True, True):
        scale.observe(finite)
        seen.append(scale.value)
    assert seen == [32768, 32768, 16384, 16384, 32768, 32768]
    assert LossScale.from_config(OptimizerConfig(), fp16=False) == LossScale(1, 1, 2000)


@pytest.mark.parametrize(
    ("scheduler", "halfway"), [("cosine_decay", 0.6), ("linear_decay", 0.6), ("polynomial_decay", 0.2 + 0.8 * 0.5**0.9)]
)
def test_decays_run_from_the_peak_to_the_floor(scheduler, halfway):
    config = OptimizerConfig(scheduler=scheduler, start_learning_rate=1, end_learning_rate=0.2, warmup_steps=3)
    rate = learning_rates(config, 13)
    assert [rate(step) for step in (0, 3, 8, 13, 99)] == pytest.approx([0.25, 1, halfway, 0.2, 0.2])
