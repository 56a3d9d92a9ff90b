"""Attention that leaves out most scores, after RainFusion (arXiv 2505.21036) and Sparse VideoGen (arXiv 2502.01776).

The text and the opening frame see every token, and every token sees them. The other tokens see a band of their
neighbours, in one of two orders: frame after frame, or site after site. Each head of each sample takes the order that
keeps more of the weight of a few queries.
"""

import logging
import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels.partial_attention import PlainPart, outside_band
from mindone_opensora.layers.blocks import TokenLayout

log = logging.getLogger(__name__)

_PROBES = 64
_GOLDEN = (math.sqrt(5) - 1) / 2  # even steps could meet the same site of every frame


def band_reach(length: int, sparsity: float) -> int:
    """Return how far a band reaches to each side, if this share of the scores lies outside it."""
    return int(length * (1 - math.sqrt(sparsity)))


@ops.constexpr(check=False)
def _first_rows(batch: int, length: int, heads: int) -> Tensor:
    """Where each head of each sample begins, if a tensor is seen as rows of one head's channels."""
    return Tensor((np.arange(batch)[:, None, None] * length * heads + np.arange(heads)).astype(np.int32))


def _column(places: np.ndarray) -> Tensor:
    return Tensor(places.astype(np.int32).reshape(1, -1, 1))


class SparseAttention(nn.Cell):
    """For static shapes, and at least two frames. `attention` is the dense cell whose place it takes."""

    def __init__(self, attention: nn.Cell, layout: TokenLayout, sparsity: float) -> None:
        super().__init__()
        self.dense_rows, length = layout.text + layout.sites, (layout.frames - 1) * layout.sites
        reach, places = band_reach(length, sparsity), np.arange(length, dtype=np.int32)
        self.attend, self.attend_in_band = attention.part(), attention.part(length, reach)
        if isinstance(self.attend, PlainPart):
            log.warning("Without fused attention, sparsity changes the video and saves no time.")
        by_site = places.reshape(-1, layout.sites).T.reshape(-1)
        site_places = np.argsort(by_site).astype(np.int32)
        self.by_frame, self.by_site, self.site_places = _column(places), _column(by_site), _column(site_places)
        probes = np.unique((np.arange(1, _PROBES + 1) * _GOLDEN % 1 * length).astype(np.int32))
        self.probes = Tensor(probes + self.dense_rows)
        self.frame_mask, self.site_mask = (
            Tensor(np.pad(outside_band(order[probes], order, reach), ((0, 0), (self.dense_rows, 0))))
            for order in (places, site_places)
        )

    def goes_by_site(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return [batch, 1, heads]."""
        probes = ops.gather(query, self.probes, 1)
        gain = self.attend(probes, key, value, self.site_mask)[1] - self.attend(probes, key, value, self.frame_mask)[1]
        return gain.sum(1).reshape(query.shape[0], 1, -1) > 0

    def reordered(self, x: Tensor, places: Tensor) -> Tensor:
        """`places` [batch, tokens, heads] names the token that each head takes at each place."""
        batch, length, heads, size = x.shape
        rows = places * heads + _first_rows(batch, length, heads)
        return ops.gather(x.reshape(-1, size), rows.reshape(-1), 0).reshape(batch, -1, heads, size)

    def construct(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dense, by_site = self.dense_rows, self.goes_by_site(query, key, value)
        order = ops.where(by_site, self.by_site, self.by_frame) + dense
        queries = self.reordered(query, order)
        near, near_total = self.attend_in_band(queries, self.reordered(key, order), self.reordered(value, order), None)
        shared, shared_total = self.attend(queries, key[:, :dense], value[:, :dense], None)
        share = ops.sigmoid(near_total - shared_total)
        merged = (near.astype(ms.float32) * share + shared.astype(ms.float32) * (1 - share)).astype(query.dtype)
        others = self.reordered(merged, ops.where(by_site, self.site_places, self.by_frame))
        return ops.cat((self.attend(query[:, :dense], key, value, None)[0], others), 1)
