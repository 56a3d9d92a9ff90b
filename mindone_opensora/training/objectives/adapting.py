"""Decides on a run's adapters, and gives them and the model under them their first values."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import listing
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.layers.lora import Adapters, block_layers
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.start_loras import StartLoras
from mindone_opensora.weights import lora
from mindone_opensora.weights.distilled import few_steps_of, recorded
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora import continuing, kept
from mindone_opensora.weights.lora.files import format_of_lora
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    ranks: dict[str, int]  # by the end of a layer's name
    alpha: float
    options: LoraConfig  # the same, as far as options can say it


class Adapted(NamedTuple):
    start: Weights  # of the adapters, and of what is saved with them untrained
    base: Weights
    config: Fields


def layout_of(options: LoraConfig, model: DiffusionModel, starts: Sequence[StartLoras]) -> Layout:
    """A LoRA that is continued decides, and otherwise the options."""
    continued = [each.continued for each in starts if each.continued]
    if not continued:
        ranks = (
            dict.fromkeys(options.lora_targets or model.lora_targets, options.lora_rank) if options.lora_rank else {}
        )
        return Layout(ranks, options.lora_alpha or options.lora_rank or 0, options)
    network = loading.build_network(model.architecture, kernels.PORTABLE)
    places = {name: place for name, (place, _) in block_layers(network).items() if model.adapts(name)}
    ranks = continuing.ranks_in_blocks(continued, places)
    rank, alpha = max(ranks.values()), abs(continued[0].config["lora_alpha"]) or 1.0
    log.info("The LoRA goes on with its own alphas, ranks (up to %d) and layers: %s.", rank, ", ".join(ranks))
    return Layout(ranks, alpha, LoraConfig(lora_rank=rank, lora_alpha=alpha, lora_targets=list(ranks)))


def adapted(adapters: Adapters, base: Weights, loras: StartLoras, seed: int) -> Adapted:
    start, merged = loading.random_weights(adapters, seed), list(loras.merged)
    if loras.continued:
        trained, start = start.shapes, continuing.fitted(loras.continued, start.shapes, adapters.alpha)
        if (carried := continuing.part_of(start, trained, is_trained=False)).shapes:
            names = listing(sorted(lora.changed_tensors(carried)), 5)
            log.info("The LoRA's changes to %s stay in it as they are, untrained.", names)
            merged.append((carried, 1.0))
    config = lora.adapter_config(base, list(adapters.layers), adapters.rank, adapters.alpha) | loras.record
    if loras.continued:
        config |= recorded(few_steps_of(loras.continued, format_of_lora(loras.continued)))
    return Adapted(start, loading.completed(kept.merged_into(base, merged), adapters.base), config)
