"""Fits weights to the model that a training run starts from."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mindone_opensora.base.errors import listing
from mindone_opensora.weights.formats import matching
from mindone_opensora.weights.store import NULL_CAPTION, LazyTensor, Tensors, Weights, tensors_of, with_tensors

log = logging.getLogger(__name__)

PATCH_KERNEL = "x_embedder.proj.weight"
_SIZE_EMBEDDERS = r"(csize|ar)_embedder\."
# Parts that PixArt may lack. Each is new only if all of it is absent: a part with gaps is damage.
_NEW_PARTS = (
    r"temporal_blocks\.",
    r"(fps|fl)_embedder\.",
    r"t_block_temp\.|blocks\.\d+\.(attn_temp\.|scale_shift_table_temporal)",
    r"(spatial_)?blocks\.\d+\.attn\.[qk]_norm\.",
    _SIZE_EMBEDDERS,
)


def is_pixart(names: Collection[str]) -> bool:
    return bool(matching(r"blocks\.\d+\.cross_attn\.kv_linear\.", names)) and not any(".attn_temp." in n for n in names)


def fit_to_model(weights: Weights, expected: Mapping[str, Sequence[int]]) -> tuple[Weights, list[str]]:
    """Return the fitted weights, and the model's tensors that keep their initial values. The caller checks the rest."""
    from_pixart = is_pixart(weights.shapes)
    dropped = matching(r"pos_embed", weights.shapes)
    if from_pixart and not matching(_SIZE_EMBEDDERS, expected):
        dropped += matching(_SIZE_EMBEDDERS, weights.shapes)
    resize = _differs_in_length(weights.shapes.get(NULL_CAPTION, ()), expected.get(NULL_CAPTION, ()))
    if not (from_pixart or dropped or resize):
        return weights, []

    tensors = {name: tensor for name, tensor in tensors_of(weights).items() if name not in dropped}
    if dropped:
        log.info("The model has no use for these tensors of %s: %s", weights.origin, listing(dropped))
    if resize:
        table, length = tensors[NULL_CAPTION], expected[NULL_CAPTION][0]
        log.info("Fitting the null caption of %s from %d tokens to %d", weights.origin, table.shape[0], length)
        rows = np.minimum(np.arange(length), table.shape[0] - 1)  # cut, or repeat the last row, as upstream does
        tensors[NULL_CAPTION] = LazyTensor((length, table.shape[1]), table.dtype, lambda: table.read()[rows])
    if not from_pixart:
        return with_tensors(weights, tensors), []

    tensors = _from_pixart(tensors, expected)
    new = {name for part in _NEW_PARTS if not matching(part, tensors) for name in matching(part, expected)}
    fresh = [name for name in expected if name in new]
    parts = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name).rsplit(".", 1)[0] for name in fresh)
    log.info("Starting from PixArt; %d tensors keep their initial values: %s", len(fresh), ", ".join(parts))
    return with_tensors(weights, tensors), fresh


def _differs_in_length(found: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(found) == len(wanted) == 2 and found[1] == wanted[1] and 0 < found[0] != wanted[0]


def _from_pixart(tensors: Tensors, expected: Mapping[str, Sequence[int]]) -> Tensors:
    if matching(r"spatial_blocks\.", expected):
        tensors = {re.sub(r"^blocks\.", "spatial_blocks.", name): tensor for name, tensor in tensors.items()}
    kernel = tensors.get(PATCH_KERNEL)
    if kernel and len(kernel.shape) == 4:
        tensors[PATCH_KERNEL] = kernel.reshaped((*kernel.shape[:2], 1, *kernel.shape[2:]))
    return tensors
