"""Video to video: denoising begins part of the way, from a noised video."""

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.continuation import Seam
from mindone_opensora.conditioning.given_files import fitted_frames, only_file, require_length
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.request import VIDEO, SampleBatch, SampleRequest, SampleSettings


class SourceVideo(Condition):
    """It needs no training, and acts only if there is a strength. Each loop takes the next part of the video."""

    accepted = (VIDEO,)

    def __init__(self, vae: Autoencoder) -> None:
        self.vae = vae

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        path = only_file(request, VIDEO)
        if settings.strength and not path:
            raise UserError("strength is set, and a prompt has no video.", "Give it one to change, or unset strength.")
        if path:
            require_length(path, Seam.of(self.vae, settings, options).total(options.loop))

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        settings = batch.settings
        if not settings.strength:
            return {}
        first = Seam.of(self.vae, settings, batch.options).start(len(batch.earlier))
        clips = (fitted_frames(each.files[VIDEO][0], settings, first, settings.frames) for each in batch.requests)
        source = np.stack([self.vae.encode(clip, batch.exchange) for clip in clips])
        added = start["latents"].shape[2] - source.shape[2]  # before the VAE's own, as in training
        return {"source": np.pad(source, ((0, 0), (0, 0), (added, 0), (0, 0), (0, 0)), "edge")}
