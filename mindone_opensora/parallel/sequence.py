"""Sequence parallelism by switching the split axis. With one rank every method is the identity.

Split axes are padded to a multiple of the group, and padding is dropped before it could act as a key. At the end every
rank joins the whole output and computes the same loss, so gradients add up to `ranks` times the true one.
"""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.parallel.collectives import OwnPart, all_gather, all_to_all
from mindone_opensora.parallel.topology import Group


def spare(length: int, ranks: int) -> int:
    return (ranks - length % ranks) % ranks


class SequenceSplit(nn.Cell):
    """For attention that is either spatial or temporal.

    Tokens [B, T, S, D] rest split along the sites S, where temporal attention, cross-attention and the MLP need no
    communication. Spatial attention switches to a split of all B x T frames, so batches of images divide well too.
    """

    def __init__(self, group: Group, kernels: Kernels) -> None:
        super().__init__()
        self.ranks = group.size
        self.pad = kernels.pad
        self.own_sites = OwnPart(group, 2)
        self.gather = all_gather(group)
        self.swap_to_frames = all_to_all(group, split_axis=0, join_axis=1)
        self.swap_to_sites = all_to_all(group, split_axis=1, join_axis=0)

    def split(self, x: Tensor) -> Tensor:
        if self.ranks == 1:
            return x
        return self.own_sites(self.pad(x, (0, 0, 0, spare(x.shape[2], self.ranks))))

    def to_frames(self, x: Tensor, sites: int) -> Tensor:
        """This rank's frames, whole, as [frames, 1, sites, D]."""
        if self.ranks == 1:
            return x
        batch, frames, own_sites, width = x.shape
        x = self.pad(x.reshape(batch * frames, own_sites, width), (0, 0, 0, 0, 0, spare(batch * frames, self.ranks)))
        return self.swap_to_frames(x)[:, :sites].expand_dims(1)

    def to_sites(self, x: Tensor, like: Tensor) -> Tensor:
        """Undo `to_frames`."""
        if self.ranks == 1:
            return x
        own_frames, _, sites, width = x.shape
        x = self.swap_to_sites(self.pad(x.reshape(own_frames, sites, width), (0, 0, 0, spare(sites, self.ranks))))
        return x[: like.shape[0] * like.shape[1]].reshape(like.shape)

    def join(self, x: Tensor, sites: int) -> Tensor:
        if self.ranks == 1:
            return x
        return self.gather(x.transpose(2, 0, 1, 3))[:sites].transpose(1, 2, 0, 3)


class HeadSplit(nn.Cell):
    """For attention among all tokens (DeepSpeed-Ulysses).

    Each rank holds all `text_rows` text tokens, followed by its part of the video's. Attention switches to a split by
    heads, in which each rank sees the text once and then the whole video.
    """

    def __init__(self, group: Group, kernels: Kernels, heads: int, text_rows: int) -> None:
        super().__init__()
        self.ranks, self.heads, self.text_rows = group.size, heads, text_rows
        self.spare_heads = spare(heads, group.size)
        self.own_heads = (heads + self.spare_heads) // group.size
        self.pad = kernels.pad
        self.own_tokens = OwnPart(group, 1)
        self.gather = all_gather(group)
        self.swap = all_to_all(group, 0, 0)  # along any other axis, the card would copy twice before it and twice after

    def split(self, x: Tensor) -> Tensor:
        """[B, text + video, D] to [B, text + this rank's part, D]."""
        if self.ranks == 1:
            return x
        own = self.own_tokens(self.padded_video(x))
        return ops.cat((x[:, : self.text_rows], own), 1) if self.text_rows else own

    def padded_video(self, x: Tensor) -> Tensor:
        video = x[:, self.text_rows :] if self.text_rows else x
        return self.pad(video, (0, 0, 0, spare(video.shape[1], self.ranks)))

    def to_heads(self, x: Tensor, video_length: int) -> Tensor:
        """[B, text + this rank's part, heads, size] to [B, text + video, this rank's heads, size]."""
        if self.ranks == 1:
            return x
        batch, rows, _, size = x.shape
        width = self.own_heads * size
        for_ranks = self.pad(x, (0, 0, 0, self.spare_heads)).reshape(batch, rows, self.ranks, width)
        by_rank = self.swap(for_ranks.transpose(2, 0, 1, 3)).transpose(1, 0, 2, 3)
        if not self.text_rows:
            return by_rank.reshape(batch, -1, self.own_heads, size)[:, :video_length]
        text = by_rank[:, :1, : self.text_rows].reshape(batch, self.text_rows, width)
        video = by_rank[:, :, self.text_rows :].reshape(batch, -1, width)[:, :video_length]
        return ops.cat((text, video), 1).reshape(batch, -1, self.own_heads, size)

    def to_tokens(self, x: Tensor) -> Tensor:
        """Undo `to_heads`. Every rank gets the text's results."""
        if self.ranks == 1:
            return x
        batch, _, _, size = x.shape
        width = self.own_heads * size
        rows = x.reshape(batch, -1, width)
        by_rank = self.padded_video(rows).reshape(batch, self.ranks, -1, width)
        if self.text_rows:
            text = ops.cat((rows[:, : self.text_rows].expand_dims(1),) * self.ranks, 1)
            by_rank = ops.cat((text, by_rank), 2)
        swapped = self.swap(by_rank.transpose(1, 0, 2, 3)).transpose(1, 2, 0, 3)
        all_heads = swapped.reshape(batch, -1, self.ranks * self.own_heads, size)
        return all_heads[:, :, : self.heads] if self.spare_heads else all_heads

    def join(self, video: Tensor, video_length: int) -> Tensor:
        """Every rank's part [B, part, D] to [B, video, D]."""
        if self.ranks == 1:
            return video
        return self.gather(video.transpose(1, 0, 2))[:video_length].transpose(1, 0, 2)
