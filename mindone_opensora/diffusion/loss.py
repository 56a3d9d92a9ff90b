"""A family's network as shared code calls it, and the one denoising loss."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.diffusion.process import Process

NOISY_FRAMES = Field("x_mask", "float32", ("B", "T"))  # the others are given, and have the time 0
LOSS_MASK = "loss_mask"  # [B, 1, T, H, W], on the latents' grid
BOUND_WEIGHT = "bound_weight"  # for each sample, a factor on the variance's term alone


def latent_field(name: str, channels: int) -> Field:
    return Field(name, "float32", ("B", channels, "T", "H", "W"))


def sample_fields(*names: str) -> tuple[Field, ...]:
    return tuple(Field(name, "float32", ("B",)) for name in names)


class Denoiser(nn.Cell):
    """`inputs` are the conditions of `predict`. Those whose first axis is "B" have a row for each sample."""

    text_inputs: tuple[Field, ...] = ()  # if any, sampling runs `project_text` on them once, for the input `text`
    predicts_variance = False  # in as many further channels

    def __init__(self, network: nn.Cell, inputs: Sequence[Field]) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.inputs, self.channels = network, tuple(inputs), network.config.latent_channels
        self.fields = (latent_field("noisy", self.channels), *sample_fields("timestep"), *inputs)

    def place(self, name: str) -> int | None:
        """Return where an input stands among the conditions, if it is one of them."""
        return next((place for place, field in enumerate(self.inputs) if field.name == name), None)

    @abstractmethod
    def predict(self, noisy: Tensor, timestep: Tensor, conditions: tuple[Tensor, ...]) -> Tensor:
        """Return the process's target in fp32, whole on every rank."""

    def project_text(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def construct(self, noisy: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        return self.predict(noisy, timestep, conditions)


def by_sample(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).reshape(values.shape[0], -1).mean(1)


class PredictionLoss(nn.Cell):
    """Runs its denoiser once. `inputs` hold the denoiser's fields, in one piece."""

    denoiser: Denoiser
    inputs: tuple[Field, ...]

    @abstractmethod
    def score(self, prediction: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `construct` does, from the denoiser's prediction."""


class DenoisingLoss(PredictionLoss):
    """Gives the batch's loss, and a vector that begins with the values in `details` and ends with each sample's.

    `variance_term` takes both halves of the prediction, the clean and the noisy latents, the times and the weights.
    """

    def __init__(self, denoiser: Denoiser, variance_term: nn.Cell | None = None, is_masked: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser, self.variance_term = denoiser, variance_term
        self.details = () if variance_term is None else ("mse", "vb")
        clean = (
            () if variance_term is None else (*sample_fields(BOUND_WEIGHT), latent_field("latents", denoiser.channels))
        )
        weights = latent_field("weights", 1) if is_masked else Field("weights", "float32", ("B", 1, "T", 1, 1))
        self.inputs = (latent_field("target", denoiser.channels), weights, *denoiser.fields, *clean)
        self.count, self.channels = len(denoiser.inputs), denoiser.channels
        self.has_further_channels, self.halves = denoiser.predicts_variance, ops.Split(1, 2)

    def construct(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.score(self.denoiser(*inputs[2 : 4 + self.count]), *inputs)

    def score(self, prediction: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (target, weights, noisy, timestep), others = inputs[:4], inputs[4:]
        if self.variance_term is None:
            error = (prediction[:, : self.channels] if self.has_further_channels else prediction) - target
            mse = by_sample(error * error, weights)
            return mse.mean(), mse
        prediction, variance = self.halves(prediction)
        error = prediction - target
        mse = by_sample(error * error, weights)
        bound = others[-2] * self.variance_term(prediction, variance, others[-1], noisy, timestep, weights)
        return (mse + bound).mean(), ops.cat((mse.mean().reshape(1), bound.mean().reshape(1), mse, bound))


def frame_weights(x_mask: np.ndarray, sample_weights: np.ndarray | float) -> np.ndarray:
    """Given frames are not scored."""
    is_noisy = np.asarray(x_mask, np.float32)
    return (is_noisy / is_noisy.mean(1, keepdims=True) * np.reshape(sample_weights, (-1, 1)))[:, None, :, None, None]


def loss_inputs(process: Process, drawn: Batch, sample_weights: np.ndarray | float = 1.0) -> Batch:
    """Add what the loss needs to `latents`, `noise`, `timestep`, `x_mask` and any loss mask."""
    latents, noise = drawn["latents"], drawn["noise"]
    times, is_noisy = np.asarray(drawn["timestep"], np.float32), np.asarray(drawn["x_mask"], np.float32)
    return drawn | {
        "noisy": process.add_noise(latents, noise, times[:, None] * is_noisy),
        "target": process.target(latents, noise, times),
        "weights": frame_weights(is_noisy, sample_weights) * drawn.get(LOSS_MASK, 1),
        BOUND_WEIGHT: np.ones(len(latents)),
    }
