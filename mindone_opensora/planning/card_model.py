"""The constants from which every time on a card is estimated. docs/performance.md gives their sources and errors."""

import math
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json

CARDS_IN_A_NODE = 8
MEASURED = ("product_flops", "vector_bytes", "score_seconds")  # by the workload `card-constants`
BACKWARD_ATTENTION = 2.5  # times the forward kernel: five products for two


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
