"""The constants of a card, and the time that its kernels take. docs/dry-run.md gives the sources."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.backend.card import USUAL_GIB
from mindone_opensora.backend.dryrun import Launch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json

MEASURED = ("product_flops", "vector_bytes", "score_seconds")  # by the workload `card-constants`
BACKWARD_ATTENTION = 2.5  # times the forward kernel: five products for two
BAND_MASK = (2048, 2048)  # by which a trace shows attention within a band
_KEY_TILE = 1024  # the kernel computes whole tiles, and so about one more than a band holds
_COLLECTIVES = ("AllGather", "ReduceScatter", "AllReduce", "AllToAll")


class CardModel(NamedTuple):
    """An Atlas 800T A2's card of 313 TFLOP/s. Unless fitted, a value is that of Ascend's msmodeling for it."""

    product_flops: float = 0.7 * 294.9e12  # per second, in bf16
    fp32_slowdown: float = 294.9 / 83
    product_bytes: float = 0.6 * 1.6 * 2**40  # per second, for products and attention
    vector_bytes: float = 0.396 * 1.6 * 2**40  # for all other kernels; fitted
    score_seconds: float = 1.114e-12  # attention's softmax, for each pair of a query and a key; fitted
    launch_seconds: float = 5e-6
    link_bytes: float = 0.7 * 196e9 / 7  # between two cards of a node
    network_bytes: float = 0.7 * 25e9  # of each card, between nodes
    collective_seconds: float = 10e-6
    int8_speedup: float = 626 / 294.9
    host_bytes: float = 20e9  # per second over the link to the host; assumed for PCIe 4.0 x16
    cards_in_a_node: int = 8
    has_switch: bool = False  # so that fewer ranks of a node still use all of a card's links
    usable_gib: float = USUAL_GIB  # of its memory, for MindSpore's pool
    title: str = "a 910B of 313 TFLOP/s"

    def attention(self, scores: float, head_size: float) -> float:
        """Return the seconds of the forward kernel's arithmetic."""
        return scores * (4 * head_size / self.product_flops + self.score_seconds)

    def collective(self, whole_bytes: float, ranks: int, apart: int = 1) -> float:
        """Return the seconds to gather, scatter or exchange so much, among ranks that are so far `apart`."""
        if ranks == 1:
            return 0
        in_node = min(ranks, max(self.cards_in_a_node // apart, 1))
        nodes = ranks / in_node
        between_nodes = self.collective_seconds + whole_bytes / in_node * (nodes - 1) / nodes / self.network_bytes
        if in_node == 1:
            return between_nodes
        in_a_node = self.link_bytes * (self.cards_in_a_node - 1) / (in_node - 1) if self.has_switch else self.link_bytes
        return whole_bytes / in_node / in_a_node + between_nodes


_A2 = CardModel()
# The fitted constants are carried over, in proportion to the rate of the memory and to that of the vector units.
_A3 = _A2._replace(
    link_bytes=0.7 * 196e9 / 15,
    network_bytes=0.7 * 196e9,
    cards_in_a_node=16,
    has_switch=True,
    int8_speedup=752 / 353.9,
)
_950 = CardModel(
    product_flops=0.9 * 378e12,
    fp32_slowdown=378 / 189,
    product_bytes=0.8 * 1.4 * 2**40,
    vector_bytes=_A2.vector_bytes * (0.8 * 1.4) / (0.6 * 1.6),
    score_seconds=_A2.score_seconds * 9 / 24,
    link_bytes=0.85 * 53e9,
    network_bytes=0.56 * 32e9,  # beyond a group of four, over PCIe
    collective_seconds=5e-6,
    int8_speedup=2,
    cards_in_a_node=4,
)
CARDS = {
    "a2": _A2,
    "a3-560t": _A3._replace(
        product_flops=0.7 * 245.8e12,
        fp32_slowdown=245.8 / 75,
        score_seconds=_A2.score_seconds * 18 / 16,
        int8_speedup=560 / 245.8,
        title="one of the two devices of an Atlas A3 card of 560 TFLOP/s",
    ),
    "a3-752t": _A3._replace(
        product_flops=0.7 * 353.9e12,
        score_seconds=_A2.score_seconds * 18 / 22,
        title="one of the two devices of an Atlas A3 card of 752 TFLOP/s",
    ),
    "950-84gb": _950._replace(usable_gib=73, title="an Atlas 350 of 84 GB"),
    "950-112gb": _950._replace(usable_gib=98, title="an Atlas 350 of 112 GB"),
}


def read_card_model(path: Path, card: CardModel = _A2) -> CardModel:
    """Take the constants that `bench --json` measured on a card, and those of `card` for the rest."""
    remedy = "Run `mindone-opensora bench card-constants --json > FILE` on a card."
    found = read_json(path).get("card-constants")
    if not isinstance(found, dict):
        raise UserError(f"{path} has no results of the workload card-constants.", remedy)
    if found.get("device") == "virtual card":
        raise UserError(f"{path} comes from the virtual card, whose times mean nothing.", remedy)
    for name in MEASURED:
        value = found.get(name)
        if type(value) not in (int, float) or not 0 < found[name] < math.inf:
            raise UserError(f"{path}: {name} is {value!r}, and must be a positive number.", remedy)
    return card._replace(**{name: found[name] for name in MEASURED}, title="the card that `bench` measured")


def kind_of(launch: Launch) -> str:
    """Fused kernels are named after all their parts, so they are grouped."""
    name = launch.kernel.removesuffix("_packet")
    if not name.startswith("GraphKernel"):
        return name
    return "fused product" if "MatMul" in name else "fused sum" if "Sum" in name else "fused element-wise"


def is_vector(kind: str) -> bool:
    """Whether it runs on the vector units alone."""
    is_product = kind in ("Dense", "fused product") or kind.startswith(("Conv", "FlashAttention", "Addmm"))
    is_product |= "matmul" in kind.lower()
    return not is_product and kind not in _COLLECTIVES


def _product_seconds(launch: Launch, kind: str, card: CardModel) -> float:
    """The factors' type decides the rate. A fused kernel may write another."""
    factor, output = launch.inputs[0], max(launch.outputs, key=lambda operand: operand.size)
    if kind.startswith("Conv"):
        is_gradient = kind.endswith("Grad")  # which takes the output's gradient first, and does two products
        weight, output = launch.inputs[1 + is_gradient], launch.inputs[0] if is_gradient else launch.outputs[0]
        flops = (4 if is_gradient else 2) * output.size * weight.size / weight.shape[0]
    else:
        if kind in ("fused product", "Addmm"):  # its factors need not be its first inputs
            factors = [operand for operand in launch.inputs if len(operand.shape) > 1]
            factor = next((a for a, b in pairwise(factors) if _multiply_to(a.shape, b.shape, output.shape)), factors[0])
        flops = 2 * factor.size * output.shape[-1]
    return flops / card.product_flops * {1: 1 / card.int8_speedup, 4: card.fp32_slowdown}.get(factor.itemsize, 1)


def _multiply_to(left: tuple[int, ...], right: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether the last two axes allow it, with either factor transposed or not."""
    sides = ((first, second) for first in (left[-2:], left[:-3:-1]) for second in (right[-2:], right[:-3:-1]))
    return min(right[-2:]) > 1 and any(a[1] == b[0] and (a[0], b[1]) == result[-2:] for a, b in sides)


def _attention_seconds(launch: Launch, card: CardModel, band_share: float) -> float:
    query, key = launch.inputs[:2]
    statistics = next(each for each in launch.outputs + launch.inputs if each.itemsize == 4 and len(each.shape) == 4)
    batch, heads, queries, _ = statistics.shape
    head_size = query.size / (batch * heads * queries)
    forward = card.attention(queries * key.size / head_size, head_size)
    if any(each.shape == BAND_MASK and each.itemsize == 1 for each in launch.inputs):
        forward *= min(band_share + _KEY_TILE / queries, 1)
    return forward * (BACKWARD_ATTENTION if "Grad" in launch.kernel else 1)


def launch_seconds(launch: Launch, card: CardModel, ranks: int = 1, shards: int = 1, band_share: float = 1) -> float:
    """A trace does not tell how wide a band is, so `band_share` gives the share of the scores that lie in one."""
    kind = kind_of(launch)
    if launch.is_view:
        return 0
    if kind in _COLLECTIVES:
        whole = max(operand.size * operand.itemsize for operand in launch.inputs + launch.outputs)
        return card.collective(whole * (1 + (kind == "AllReduce")), shards if kind == "AllToAll" else ranks)
    if is_vector(kind):
        return max(launch.bytes_moved / card.vector_bytes, card.launch_seconds)
    if kind.startswith("FlashAttention"):
        arithmetic = _attention_seconds(launch, card, band_share)
    else:
        arithmetic = _product_seconds(launch, kind, card)
    return max(arithmetic, launch.bytes_moved / card.product_bytes, card.launch_seconds)


def seconds_by_kind(
    launches: Iterable[Launch], card: CardModel, ranks: int = 1, shards: int = 1, band_share: float = 1
) -> dict[str, float]:
    """The costliest kind comes first. Collectives are added, although some run beside other kernels."""
    seconds: dict[str, float] = defaultdict(float)
    for launch in launches:
        seconds[kind_of(launch)] += launch_seconds(launch, card, ranks, shards, band_share)
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
