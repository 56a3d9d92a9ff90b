"""Any latent frames may be given: drawn by pattern in training, and taken from references in sampling."""

import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.files import stamp
from mindone_opensora.conditioning.continuation import ContinuingCondition, Seam
from mindone_opensora.conditioning.mask_ratios import draw_frame_mask
from mindone_opensora.conditioning.mask_strategy import apply_strategy, continue_strategy, parse_strategy
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.media.transforms import Size
from mindone_opensora.media.video import probe_clip, read_clip
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.request import REFERENCES, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.parallel.exchange import Exchange

log = logging.getLogger(__name__)

_KEPT_REFERENCES = 16  # as one often serves many prompts


class FrameMasks(ContinuingCondition):
    """The clips of earlier loops count as further references, after those of the request."""

    accepted = (REFERENCES,)

    def __init__(self, vae: Autoencoder, repeats_one_frame: bool) -> None:
        """With `repeats_one_frame`, a reference of one frame fills its whole place."""
        super().__init__(vae)
        self.repeats_one_frame = repeats_one_frame
        self.ratios: Mapping[str, float] = {}  # of the patterns in training
        self._encoded_file = lru_cache(_KEPT_REFERENCES)(self._encode_file)

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        count, frames = drawn["x_mask"].shape
        return {"x_mask": np.stack([draw_frame_mask(rng, frames, self.ratios) for _ in range(count)])}

    def for_validation(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        return {}

    def _strategy(
        self, request: SampleRequest, loop: int, settings: SampleSettings, options: ConditioningConfig
    ) -> str:
        if not (loop and self.overlap(settings, options)):
            return request.strategy
        before, shared = len(request.references) + loop - 1, options.condition_frame_length
        return continue_strategy(request.strategy, loop, before, shared, options.condition_frame_edit)

    def _blank(self, frames: int) -> np.ndarray:
        return np.zeros((1, self.vae.space.latent_frames(frames)))

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        """The lengths alone tell whether a strategy fits."""
        used = {group.reference for group in parse_strategy(request.strategy) if group.loop < options.loop}
        for index, path in enumerate(request.references):
            if index not in used:
                log.warning("%s has no effect: the mask strategy %r does not use it.", path, request.strategy)
        cut = Seam.of(self.vae, settings, options).cut
        references = [self._blank(probe_clip(path).num_frames) for path in request.references]
        for loop in range(options.loop):
            strategy = self._strategy(request, loop, settings, options)
            noise = self._blank(settings.frames)
            apply_strategy(noise, references, strategy, loop, options.align, self.repeats_one_frame)
            references.append(self._blank(settings.frames - cut))

    def _encode_file(self, path: Path, written: str | None, size: Size, exchange: Exchange) -> np.ndarray:
        return self.vae.encode(read_clip(path, size), exchange)

    def _references(self, batch: SampleBatch, place: int, strategy: str) -> Sequence[np.ndarray]:
        """Encode those that this loop uses."""
        files, loop = batch.requests[place].references, len(batch.earlier)
        cut = Seam.of(self.vae, batch.settings, batch.options).cut
        references = [np.zeros(0)] * (len(files) + loop)
        for index in sorted({group.reference for group in parse_strategy(strategy) if group.loop == loop}):
            if index < len(files):
                path = files[index]
                references[index] = self._encoded_file(path, stamp(path), batch.settings.size, batch.exchange)
            else:
                references[index] = self.vae.encode(batch.earlier[index - len(files)][place][cut:], batch.exchange)
        return references

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        loop, options, placed = len(batch.earlier), batch.options, []
        for place, (request, noise) in enumerate(zip(batch.requests, start["latents"], strict=True)):
            strategy = self._strategy(request, loop, batch.settings, options)
            references = self._references(batch, place, strategy)
            placed.append(apply_strategy(noise, references, strategy, loop, options.align, self.repeats_one_frame))
        latents, edit_ratios = zip(*placed, strict=True)
        return {"latents": np.stack(latents), "edit_ratios": np.stack(edit_ratios)}
