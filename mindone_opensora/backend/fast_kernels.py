"""Decides whether a card may use two things that MindSpore does not promise, by trying them on it.

They are attention within CANN's limits instead of MindSpore's, and O1's fusion of matrix products, which is a beta.
"""

import logging
import os
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend import ascend, device, fusable
from mindone_opensora.backend.flash_attention import MAX_BATCH, FlashAttention
from mindone_opensora.backend.graph import from_array, to_array

log = logging.getLogger(__name__)

FLAGS, _FUSE_PRODUCTS = "MS_DEV_GRAPH_KERNEL_FLAGS", "--enable_cluster_ops=MatMul,BatchMatMul"
_HEADS, _HEAD_SIZE = 2, 72
_ROWS, _WIDTH = (3, MAX_BATCH + 8), _HEADS * _HEAD_SIZE
_TOLERANCE = 4e-2  # of the largest magnitude; a wrong kernel is off by tens of percent


def fuses() -> bool:
    """Whether graphs are fused, by a MindSpore in which the dry run has checked our forms for it."""
    compiles = ms.get_context("mode") == ms.GRAPH_MODE and ms.context.get_jit_config().get("jit_level") == "O1"
    return compiles and device.version() >= (2, 10)


class _Trial(nn.Cell):
    """A projection and attention among frames, with their gradients."""

    def __init__(self, fast: bool) -> None:
        super().__init__()
        self.fast, self.attend = fast, FlashAttention(_HEAD_SIZE, 0, lenient=fast)
        self.product = (fusable if fast and fuses() else ascend).Product(True)
        self.differentiate = ops.value_and_grad(self.score, (0, 1))

    def score(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = self.product(x, weight, bias) * x
        if self.fast:
            mixed = self.attend.joined(y, x, y, None, "SBH")
        else:
            x, y = x.reshape(1, _ROWS[0], -1, _HEAD_SIZE), y.reshape(1, _ROWS[0], -1, _HEAD_SIZE)
            mixed = self.attend(y, x, y, None)
        return ops.square(mixed.astype(ms.float32).reshape(-1)).sum()

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        score, gradients = self.differentiate(x, weight, bias)
        return (score,) + gradients


def _results(fast: bool, dtype: Any) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    sizes = (((*_ROWS, _WIDTH), 0.5), ((_WIDTH, _WIDTH), _WIDTH**-0.5), ((_WIDTH,), 0.1))
    return list(
        map(to_array, _Trial(fast)(*(from_array(rng.normal(0, spread, shape), dtype) for shape, spread in sizes)))
    )


def _fault(dtype: Any, expected: list[np.ndarray]) -> str | None:
    try:
        found = _results(True, dtype)
    except (RuntimeError, ValueError) as error:
        return " ".join(str(error).split())[:300]
    gap = np.max(
        [np.abs(ours - right).max() / np.abs(right).max() for ours, right in zip(found, expected, strict=True)]
    )
    return None if gap <= _TOLERANCE else f"their results differ from the usual kernels' by {gap:.1e}"


@cache
def _passes_trial(dtype: Any) -> bool:
    is_simulated = device.is_simulated()
    expected = [] if is_simulated else _results(False, dtype)
    sets_flags = fuses() and FLAGS not in os.environ
    if sets_flags:
        os.environ[FLAGS] = _FUSE_PRODUCTS
    fault = None if is_simulated else _fault(dtype, expected)
    if fault:
        log.warning("The fast kernels fail on this card, so this runs as with --fast_kernels False: %s", fault)
        if sets_flags:
            del os.environ[FLAGS]
    return not fault


def in_use(dtype: Any) -> bool:
    """Call on a card that has fused attention. The first call for a type compiles two small graphs."""
    return device.allows_fast_kernels() and _passes_trial(dtype)
