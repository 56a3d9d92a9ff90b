"""Loss masks: where in a clip the loss counts. The denoiser never sees them."""

from itertools import pairwise

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.dataset import Companion, Dataset
from mindone_opensora.data.loss_masks import loss_masks
from mindone_opensora.diffusion.loss import LOSS_MASK
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.condition import Condition


class LossMask(Condition):
    """A latent counts by the mean red of the pixels that it stands for. The loss is not scaled up again."""

    def __init__(self, vae: Autoencoder) -> None:
        self.vae = vae
        self.is_used = False  # by any of the tables that it has been shown

    def companions(self, dataset: Dataset, data: DataConfig) -> dict[str, Companion]:
        masks = loss_masks(dataset, data)
        return {LOSS_MASK: masks} if masks else {}

    def expect(self, dataset: Dataset, data: DataConfig) -> None:
        self.is_used |= LOSS_MASK in dataset.companions

    def encode(self, media: Batch) -> Batch:
        if LOSS_MASK not in media:
            return {}
        red, space, side = media[LOSS_MASK][..., 0], self.vae.space, self.vae.downscale
        latent_frames, rows, columns = space.latent_size(*red.shape[1:])
        cells = red[:, :, : rows * side, : columns * side].reshape(*red.shape[:2], rows, side, columns, side)
        by_frame = cells.mean((3, 5), dtype=np.float64) / 255
        ends = [0, *(space.frames_of_first(count + 1, red.shape[1]) for count in range(latent_frames))]
        means = [by_frame[:, first:stop].mean(1) for first, stop in pairwise(ends)]
        return {LOSS_MASK: np.stack(means, 1)[:, None].astype(np.float32)}

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        if not self.is_used:
            return {}
        count, _, *size = drawn["latents"].shape
        mask = given[LOSS_MASK] if LOSS_MASK in given else np.ones((count, 1, *size), np.float32)
        added = size[0] - mask.shape[2]  # a family may repeat the latents' beginning
        return {LOSS_MASK: np.pad(mask, ((0, 0), (0, 0), (added, 0), (0, 0), (0, 0)), "edge")}
