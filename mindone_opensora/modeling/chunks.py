"""Cuts a batch of frames into chunks inside a graph, so that per-frame work holds one chunk at a time."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels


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
