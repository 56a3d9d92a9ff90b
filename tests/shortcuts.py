"""Sparse attention and int8 on any device, beside PyTorch models that share no code with them."""

import math

import numpy as np
import torch
from mindspore import nn, ops

from mindone_opensora.backend.graph import from_array, to_array
from mindone_opensora.layers import int8
from mindone_opensora.layers.blocks import TokenLayout
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.sparse_attention import SparseAttention
from mindone_opensora.modeling import loading
from mindone_opensora.weights.store import Weights

LAYOUT, SPARSITY, HEAD = TokenLayout(text=3, frames=9, sites=12), 0.64, 16
BY_SITE = np.array([[True, False, True], [False, False, True]])  # for each head of each sample


def gap(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def exact_in_bf16(values):
    return torch.tensor(values).bfloat16().float().numpy()


def _attention_inputs():
    """A head looks mostly at its own site in all frames, or mostly at its own frame."""
    rng, (text, frames, sites) = np.random.default_rng(0), LAYOUT
    frame, site = np.divmod(np.arange(frames * sites), sites)
    marks = np.where(BY_SITE[:, None, :, None], np.eye(HEAD)[site][:, None], np.eye(HEAD)[frame][:, None])
    marks = np.pad(3 * marks, ((0, 0), (text, 0), (0, 0), (0, 0)))
    return [exact_in_bf16(weight * marks + 0.7 * rng.standard_normal(marks.shape)) for weight in (1, 1, 0)]


def allowed_pairs(by_site):
    text, frames, sites = LAYOUT
    frame, site = np.divmod(np.arange((frames - 1) * sites), sites)
    place = site * (frames - 1) + frame if by_site else frame * sites + site
    near = np.abs(place[:, None] - place) <= int(len(place) * (1 - math.sqrt(SPARSITY)))
    return np.pad(near, (text + sites, 0), constant_values=True)


def sparse_attention_gaps(kernels):
    """To dense attention under the masks that the heads should choose, under the other ones, and under none."""
    inputs = _attention_inputs()
    sparse = SparseAttention(kernels.attention(HEAD, 0), LAYOUT, SPARSITY)
    found = to_array(sparse(*(from_array(each, kernels.dtype) for each in inputs)))
    gaps = []
    for choice in (BY_SITE, ~BY_SITE, None):
        mask = None if choice is None else torch.tensor(np.array([list(map(allowed_pairs, row)) for row in choice]))
        by_head = [torch.tensor(each).transpose(1, 2) for each in inputs]
        gaps.append(
            gap(found, torch.nn.functional.scaled_dot_product_attention(*by_head, mask).transpose(1, 2).numpy())
        )
    return gaps


class _OneLayer(nn.Cell):
    def __init__(self, kernels):
        super().__init__()
        self.block = nn.SequentialCell([Linear(48, 32, kernels)])

    def units(self):
        return [self.block]

    def construct(self, x, slope):
        return (self.block(x) * slope).sum()


class _Both(nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network, self.differentiate = network, ops.grad(network, 0)

    def construct(self, x, slope):
        return self.network.block(x), self.differentiate(x, slope)


def _rounded(rows):
    steps = rows.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return (rows / steps).round() * steps


def int8_gaps(kernels):
    """Of the value and the gradient: to a model of the same rounding, and to one that rounds nothing."""
    rng = np.random.default_rng(0)
    shapes = ((2, 5, 48), (2, 5, 32), (32, 48), (32,))
    x, slope, weight, bias = (exact_in_bf16(rng.standard_normal(shape)) for shape in shapes)
    # Outliers make the steps coarse, in a channel that then counts for nothing. Zeros have no step at all.
    x[..., 0], x[..., 1], x[0, 0], weight[:, 0], weight[:, 1], weight[3] = 64, 0, 0, 0, 64, 0
    network = int8.quantise(_OneLayer(kernels), kernels)
    tensors = {"block.0.weight": weight, "block.0.bias": bias}
    loading.load_into(network, Weights("drawn", {name: each.shape for name, each in tensors.items()}, tensors.get))
    found = list(map(to_array, _Both(network)(from_array(x, kernels.dtype), from_array(slope, kernels.dtype))))
    gaps = {}
    for name, rounding in (("same", _rounded), ("exact", lambda rows: rows)):
        given = torch.tensor(x, requires_grad=True)
        value = (given + (rounding(given) - given).detach()) @ rounding(torch.tensor(weight)).T + torch.tensor(bias)
        value.backward(torch.tensor(slope))
        gaps[name] = [gap(found[0], value.detach().numpy()), gap(found[1][..., 2:], given.grad.numpy()[..., 2:])]
    return gaps
