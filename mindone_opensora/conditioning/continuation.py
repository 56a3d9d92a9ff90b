"""Long videos: each loop begins with the last frames of the one before."""

from typing import NamedTuple

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.request import SampleBatch, SampleSettings


class Seam(NamedTuple):
    frames: int  # of one loop
    shared: int = 0  # by two loops
    cut: int = 0  # where a clip is cut, to be encoded as a whole and continued

    @classmethod
    def of(cls, vae: Autoencoder, settings: SampleSettings, options: ConditioningConfig) -> "Seam":
        shared, align, frames = options.condition_frame_length, options.align, settings.frames
        if options.loop == 1:
            return cls(frames)
        if shared >= (length := vae.space.latent_frames(frames)):
            raise UserError(
                f"Clips of {frames} frame(s) have {length} latent frame(s), and condition_frame_length is {shared}.",
                "Lower it or raise num_frames, so that each loop adds something.",
            )
        if align and shared % align:
            raise UserError(f"condition_frame_length {shared} is no multiple of align {align}.", "Change one of them.")
        return cls(frames, *vae.overlap(shared, frames))

    def start(self, loop: int) -> int:
        """Return where a loop begins in the whole video."""
        return loop * (self.frames - self.shared)

    def total(self, loops: int) -> int:
        return self.start(loops - 1) + self.frames


class ContinuingCondition(Condition):
    """One that gives the denoiser the frames which two loops share."""

    def __init__(self, vae: Autoencoder) -> None:
        self.vae = vae

    def overlap(self, settings: SampleSettings, options: ConditioningConfig) -> int:
        return Seam.of(self.vae, settings, options).shared

    def carried(self, batch: SampleBatch, place: int) -> np.ndarray | None:
        """Return those frames of one video, if this loop has any."""
        shared = self.overlap(batch.settings, batch.options)
        return batch.earlier[-1][place][-shared:] if batch.earlier and shared else None


class CarriedLatents(ContinuingCondition):
    """For a model without an input for them: their latents are put in place, and held while the rest is denoised."""

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        latents, edit_ratios = start["latents"].copy(), start["edit_ratios"].copy()
        for place in range(len(latents)):
            if (frames := self.carried(batch, place)) is not None:
                held = self.vae.encode(frames)
                latents[place, :, : held.shape[1]], edit_ratios[place, : held.shape[1]] = held, 0
        return {"latents": latents, "edit_ratios": edit_ratios}
