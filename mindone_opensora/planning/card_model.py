"""The constants of a card, and the time that its kernels take. docs/dry-run.md gives the sources."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.backend.dryrun import Launch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json

CARDS_IN_A_NODE = 8
MEASURED = ("product_flops", "vector_bytes", "score_seconds")  # by the workload `card-constants`
BACKWARD_ATTENTION = 2.5  # times the forward kernel: five products for two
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

    def attention(self, scores: float, head_size: float) -> float:
        """Return the seconds of the forward kernel's arithmetic."""
        return scores * (4 * head_size / self.product_flops + self.score_seconds)

    def collective(self, whole_bytes: float, ranks: int) -> float:
        """Return the seconds to gather, scatter or exchange so much. Each pair of cards in a node has its own link."""
        if ranks == 1:
            return 0
        in_node, nodes = min(ranks, CARDS_IN_A_NODE), max(ranks / CARDS_IN_A_NODE, 1)
        by_byte = 1 / self.link_bytes + (nodes - 1) / nodes / self.network_bytes
        return self.collective_seconds + whole_bytes / in_node * by_byte


def read_card_model(path: Path) -> CardModel:
    """Take the constants that `bench --json` measured on a card, and the usual ones for the rest."""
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
    return CardModel(**{name: found[name] for name in MEASURED})


def kind_of(launch: Launch) -> str:
    """Fused kernels are named after all their parts, so they are grouped."""
    name = launch.kernel.removesuffix("_packet")
    if not name.startswith("GraphKernel"):
        return name
    return "fused product" if "MatMul" in name else "fused sum" if "Sum" in name else "fused element-wise"


def is_vector(kind: str) -> bool:
    """Whether it runs on the vector units alone."""
    is_product = kind in ("Dense", "fused product") or kind.startswith(("Conv", "FlashAttention")) or "MatMul" in kind
    return not is_product and kind not in _COLLECTIVES


def _product_flops(launch: Launch, kind: str) -> float:
    if kind.startswith("Conv"):
        is_gradient = kind.endswith("Grad")  # which takes the output's gradient first, and does two products
        weight, output = launch.inputs[1 + is_gradient], launch.inputs[0] if is_gradient else launch.outputs[0]
        return (4 if is_gradient else 2) * output.size * weight.size / weight.shape[0]
    if kind == "fused product":  # its factors need not be its first inputs
        output = max(launch.outputs, key=lambda operand: operand.size)
        factors = [operand for operand in launch.inputs if len(operand.shape) > 1]
        pairs = (a for a, b in pairwise(factors) if _multiply_to(a.shape, b.shape, output.shape))
        return 2 * next(pairs, factors[0]).size * output.shape[-1]
    return 2 * launch.inputs[0].size * launch.outputs[0].shape[-1]


def _multiply_to(left: tuple[int, ...], right: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether the last two axes allow it, with either factor transposed or not."""
    sides = ((first, second) for first in (left[-2:], left[:-3:-1]) for second in (right[-2:], right[:-3:-1]))
    return min(right[-2:]) > 1 and any(a[1] == b[0] and (a[0], b[1]) == result[-2:] for a, b in sides)


def _attention_seconds(launch: Launch, card: CardModel) -> float:
    query, key = launch.inputs[:2]
    statistics = next(each for each in launch.outputs + launch.inputs if each.itemsize == 4 and len(each.shape) == 4)
    batch, heads, queries, _ = statistics.shape
    head_size = query.size / (batch * heads * queries)
    forward = card.attention(queries * key.size / head_size, head_size)
    return forward * (BACKWARD_ATTENTION if "Grad" in launch.kernel else 1)


def launch_seconds(launch: Launch, card: CardModel, ranks: int = 1, shards: int = 1) -> float:
    kind = kind_of(launch)
    if launch.is_view:
        return 0
    if kind in _COLLECTIVES:
        whole = max(operand.size * operand.itemsize for operand in launch.inputs + launch.outputs)
        return card.collective(whole * (1 + (kind == "AllReduce")), shards if kind == "AllToAll" else ranks)
    if is_vector(kind):
        return max(launch.bytes_moved / card.vector_bytes, card.launch_seconds)
    if kind.startswith("FlashAttention"):
        arithmetic = _attention_seconds(launch, card)
    else:
        is_fp32 = all(operand.itemsize == 4 for operand in launch.outputs)
        arithmetic = _product_flops(launch, kind) / card.product_flops * (card.fp32_slowdown if is_fp32 else 1)
    return max(arithmetic, launch.bytes_moved / card.product_bytes, card.launch_seconds)


def seconds_by_kind(launches: Iterable[Launch], card: CardModel, ranks: int = 1, shards: int = 1) -> dict[str, float]:
    """The costliest kind comes first. Collectives are added, although some run beside other kernels."""
    seconds: dict[str, float] = defaultdict(float)
    for launch in launches:
        seconds[kind_of(launch)] += launch_seconds(launch, card, ranks, shards)
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
