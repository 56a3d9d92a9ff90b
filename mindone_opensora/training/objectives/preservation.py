"""The loss that holds a LoRA to its model, on the same noisy latents under a caption without the trigger word."""

from collections.abc import Sequence

import numpy as np

from mindone_opensora.backend.graph import Batch, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.diffusion.loss import BOUND_WEIGHT, Denoiser, frame_weights
from mindone_opensora.diffusion.passes import Prediction
from mindone_opensora.layers.lora import Adapters
from mindone_opensora.training.objectives.objective import under, with_prefix

_PREFIX = "preserved/"


def check_preservation(config: DiffusionConfig) -> None:
    preserved = [each for each in config.data.each_dataset() if each.preservation_weight]
    if preserved and not config.trains_lora:
        raise UserError(
            "preservation_weight holds a LoRA to its model, and this run trains none.", "Unset it, or set lora_rank."
        )
    if preserved and not any(each.trigger_word for each in preserved):
        raise UserError(
            "preservation_weight needs to know the trigger word, which it replaces by class_word.", "Set trigger_word."
        )


def preserved_inputs(inputs: Batch, texts: Batch, sample_weights: Sequence[float] | np.ndarray) -> Batch:
    """Return the inputs in which that loss differs. No loss mask applies to it, and it trains no variance."""
    weights = np.broadcast_to(frame_weights(inputs["x_mask"], np.asarray(sample_weights)), inputs["weights"].shape)
    return with_prefix(_PREFIX, texts | {"weights": weights, BOUND_WEIGHT: np.zeros(len(weights))})


class Preservation:
    """Gives the loss's inputs for a second pass, whose target is the prediction with the adapters switched off."""

    def __init__(self, denoiser: Denoiser, adapters: Adapters, dynamic: bool) -> None:
        self._predict = Prediction(denoiser, dynamic, "the model without its LoRA")
        self._adapters, self._channels = adapters, denoiser.channels

    def __call__(self, prepared: Batch) -> Batch:
        inputs = under(_PREFIX, prepared)
        self._adapters.switch(False)
        try:
            return inputs | {"target": to_array(self._predict(inputs))[:, : self._channels]}
        finally:
            self._adapters.switch(True)
