"""Times single kernels, as yardsticks for `bench`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, bfloat16, nn, ops

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import from_array, to_device
from mindone_opensora.planning.card_model import CardModel

_SIDE = 8192


class _Product(nn.Cell):
    def construct(self, left: Tensor, right: Tensor) -> Tensor:
        return ops.matmul(left, right)


def seconds_of(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def matrix_rates() -> list[float]:
    """FLOP/s of fp32 products of 2048 cubed, by NumPy and by MindSpore: the best of six each."""
    matrix = np.random.default_rng(0).random((2048, 2048), np.float32)
    tensor, product = Tensor(matrix), _Product()
    ways = (lambda: matrix @ matrix, lambda: product(tensor, tensor).asnumpy())
    return [2 * 2048**3 / min(seconds_of(way) for _ in range(6)) for way in ways]


class _Sum(nn.Cell):
    def construct(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right


def _on_the_card(cell: nn.Cell, shape: tuple[int, ...], operands: int, *others: None) -> float:
    """The best of six runs on bf16 operands of one shape."""
    operand = to_device(from_array(np.random.default_rng(0).random(shape, np.float32), bfloat16))
    inputs = [operand, *(operand.copy() for _ in range(operands - 1))]

    def run() -> None:
        cell(*inputs, *others)
        device.wait()

    return min(seconds_of(run) for _ in range(6))


def card_matrix_rate() -> float:
    """FLOP/s of bf16 products of two square matrices."""
    return 2 * _SIDE**3 / _on_the_card(_Product(), (_SIDE, _SIDE), operands=2)


def card_constants() -> dict[str, float]:
    """Those of `CardModel` that single kernels show."""
    product_flops, heads, head_size = card_matrix_rate(), 16, 64
    moved = 3 * 2 * 4 * _SIDE**2 / _on_the_card(_Sum(), (4, _SIDE, _SIDE), operands=2)
    attention = kernels.select("benchmark", "bf16", True).attention(head_size, heads)
    score = _on_the_card(attention, (1, 2 * _SIDE, heads, head_size), 3, None) / (heads * (2 * _SIDE) ** 2)
    softmax = max(score - 4 * head_size / product_flops, CardModel().score_seconds / 100)  # the products may hide it
    return {"product_flops": product_flops, "vector_bytes": moved, "score_seconds": softmax}
