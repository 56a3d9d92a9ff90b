"""What the autoencoders' graphs share: the posterior, the residual unit, and chunks of frames."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels

LOG_VARIANCE_RANGE = (-30.0, 20.0)
_halves = ops.Split(1, 2)


def posterior(moments: Tensor) -> tuple[Tensor, Tensor]:
    """An encoder's output to the mean and deviation, in fp32."""
    mean, log_variance = _halves(moments.astype(ms.float32))
    return mean, ops.exp(0.5 * ops.clamp(log_variance, LOG_VARIANCE_RANGE[0], LOG_VARIANCE_RANGE[1]))


def kl_divergence(mean: Tensor, deviation: Tensor) -> Tensor:
    """From the standard normal, summed over each sample."""
    terms = mean * mean + deviation * deviation - 1 - 2 * ops.log(deviation)
    return 0.5 * terms.reshape(mean.shape[0], -1).sum(1)


def as_frames(video: Tensor) -> Tensor:
    """[B, C, T, H, W] to [B·T, C, H, W]."""
    return video.transpose(0, 2, 1, 3, 4).reshape(-1, video.shape[1], video.shape[3], video.shape[4])


def as_video(frames: Tensor, batch: int) -> Tensor:
    return frames.reshape(batch, -1, frames.shape[1], frames.shape[2], frames.shape[3]).transpose(0, 2, 1, 3, 4)


def share_of(shape: tuple[int, ...]) -> Tensor:
    """1 / size. With dynamic shapes, the dry run cannot follow arithmetic on a tensor and an axis's length."""
    return ops.reciprocal(ops.ones(shape, ms.float32).sum())


def frame_share(video: Tensor) -> Tensor:
    return share_of((video.shape[0], video.shape[2]))


def values_in_a_frame(video: Tensor) -> Tensor:
    return ops.ones((video.shape[1], video.shape[3]), ms.float32).sum() * ops.ones((video.shape[4],), ms.float32).sum()


def inner_product(x: Tensor, other: Tensor) -> Tensor:
    """Flattened, since the gradient of a sum repeats along each axis, and a card's kernel repeats four at most."""
    return (x * other).reshape(-1).sum()


def with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """The constant `value`, made to have the gradient `slope` by `x`."""
    return ops.stop_gradient(value) + inner_product(x - ops.stop_gradient(x), ops.stop_gradient(slope))


class ResidualUnit(nn.Cell):
    """Subclasses supply the two norms and convolutions, and a shortcut under the name their checkpoints use."""

    def branch(self, x: Tensor) -> Tensor:
        return self.conv2(ops.silu(self.norm2(self.conv1(ops.silu(self.norm1(x))))))


class Chunks(nn.Cell):
    """[N, C, H, W] to a tuple of chunks of about `size` frames.

    Under dynamic shapes their number comes from the largest batch, and blank frames fill them evenly.
    """

    def __init__(self, size: int | None, kernels: Kernels) -> None:
        super().__init__()
        self.size = size or 0
        self.most = max(1, -(-kernels.bounds.frames // size)) if size else 1
        self.pad = kernels.pad

    def construct(self, frames: Tensor) -> tuple[Tensor, ...]:
        count = frames.shape[0]
        if self.most == 1:
            return (frames,)
        if ops.isconstant(count):
            return tuple([frames[start : start + self.size] for start in range(0, count, self.size)])
        blanks = (self.most - count % self.most) % self.most
        return ops.Split(0, self.most)(self.pad(frames, (0, 0, 0, 0, 0, 0, 0, blanks)))


def joined(chunks: tuple[Tensor, ...], count: int) -> Tensor:
    """Without the blank frames."""
    return chunks[0] if len(chunks) == 1 else ops.cat(chunks)[:count]
