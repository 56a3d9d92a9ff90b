"""Sequence parallelism by switching the split axis. With one rank every method is the identity.

Tokens [B, T, S, D] rest split along the sites S, where temporal attention, cross-attention and the MLP need no
communication. Spatial attention switches to a split of all B x T frames, so batches of images divide well too.
Both axes are padded to a multiple of the group, and padding is dropped before it could act as a key.
"""

from mindspore import Tensor, nn

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.parallel.collectives import OwnPart, all_gather, all_to_all
from mindone_opensora.parallel.topology import Group


class SequenceSplit(nn.Cell):
    def __init__(self, group: Group, kernels: Kernels) -> None:
        super().__init__()
        self.ranks = group.size
        self.pad = kernels.pad
        self.own_sites = OwnPart(group, 2)
        self.gather = all_gather(group)
        self.swap_to_frames = all_to_all(group, split_axis=0, join_axis=1)
        self.swap_to_sites = all_to_all(group, split_axis=1, join_axis=0)

    def spare(self, length: int) -> int:
        return (self.ranks - length % self.ranks) % self.ranks

    def split(self, x: Tensor) -> Tensor:
        if self.ranks == 1:
            return x
        return self.own_sites(self.pad(x, (0, 0, 0, self.spare(x.shape[2]))))

    def to_frames(self, x: Tensor, sites: int) -> Tensor:
        """This rank's frames, whole, as [frames, 1, sites, D]."""
        if self.ranks == 1:
            return x
        batch, frames, own_sites, width = x.shape
        x = self.pad(x.reshape(batch * frames, own_sites, width), (0, 0, 0, 0, 0, self.spare(batch * frames)))
        return self.swap_to_frames(x)[:, :sites].expand_dims(1)

    def to_sites(self, x: Tensor, like: Tensor) -> Tensor:
        """Undo `to_frames`."""
        if self.ranks == 1:
            return x
        own_frames, _, sites, width = x.shape
        x = self.swap_to_sites(self.pad(x.reshape(own_frames, sites, width), (0, 0, 0, self.spare(sites))))
        return x[: like.shape[0] * like.shape[1]].reshape(like.shape)

    def join(self, x: Tensor, sites: int) -> Tensor:
        """Every rank then computes the same loss, so gradients add up to `ranks` times the true one."""
        if self.ranks == 1:
            return x
        return self.gather(x.transpose(2, 0, 1, 3))[:sites].transpose(1, 2, 0, 3)
