"""What the objectives of autoencoders share: LPIPS, the checks, and the scores of held-out clips."""

import logging
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mindspore import nn

from mindone_opensora.backend import card, device, kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.autoencoders import VaeTrainConfig
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.encoders.lpips import Perceptual, PerceptualTerm, check_side, clip_scores
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import to_pixels, write_numbered
from mindone_opensora.modeling import loading
from mindone_opensora.planning.autoencoder_memory import AutoencoderMemory, Blocks
from mindone_opensora.planning.memory import require_half_precision
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.objectives.objective import Objective, Scorer
from mindone_opensora.weights.formats import Fields

log = logging.getLogger(__name__)


class Reconstruction(Objective):
    architecture: loading.Architecture
    downscale: int
    frozen: tuple[str, ...]  # how the names of the parameters that are not trained begin

    def __init__(self, config: VaeTrainConfig) -> None:
        self.settings = config
        self.perceptual = Perceptual(config.lpips, config.runtime.dtype)
        self.scores_lpips = bool(config.validation.val_csv_path) and config.validation.eval_lpips

    def check_inputs(self, dataset: Dataset) -> None:
        if self.scores_lpips or self.settings.loss.perceptual_loss_weight:
            self.perceptual.check()

    def check_shapes(self, shapes: Sequence[BatchShape]) -> None:
        held_out, trains_lpips = self.settings.validation, bool(self.settings.loss.perceptual_loss_weight)
        for shape in shapes:
            check_side(shape[2:], self.downscale, False, trains_lpips)
            if held_out.val_csv_path:
                size = held_out.val_image_size or shape[2:]
                check_side(size, self.downscale, True, trains_lpips or self.scores_lpips)

    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        self.check_shapes(shapes)
        parts = dataset.parts_under(self.settings.data)
        if any(each.mask or each.weight != 1 for each in dataset.details.values()) or any(
            part.config.loss_weight != 1 or part.config.loss_mask_folder or part.config.loss_mask_path for part in parts
        ):
            log.warning("The clips' weights and loss masks are for denoisers, and a VAE's loss does not read them.")

    @abstractmethod
    def blocks(self, shape: BatchShape) -> Blocks: ...

    def memory(self, shapes: Sequence[BatchShape]) -> AutoencoderMemory:
        require_half_precision(self.settings.runtime)
        self.check_shapes(shapes)
        sizes = loading.network_shapes(loading.build_network(self.architecture, kernels.PORTABLE))
        return AutoencoderMemory(
            parameters=sum(map(math.prod, sizes.values())),
            trained=sum(math.prod(size) for name, size in sizes.items() if not name.startswith(self.frozen)),
            blocks=self.blocks,
            frames_per_chunk=self.settings.model.vae_micro_batch_size,
            has_lpips=bool(self.settings.loss.perceptual_loss_weight),
        )

    def warn_if_too_large(self, shapes: Sequence[BatchShape]) -> None:
        """Compiling takes minutes, so say at once what will probably end in an allocation error."""
        runtime = self.settings.runtime
        if device.current() != "Ascend" or runtime.dtype == "fp32" or runtime.enable_flash_attention is False:
            return
        cap = card.cap_gib(runtime, card.usable_gib())
        memory, setup = self.memory(shapes), Setup.of(self.settings, 1)
        worst = max(shapes, key=lambda shape: memory.peak_gib(shape, setup))
        if (peak := memory.peak_gib(worst, setup)) > cap:
            log.warning(
                "A batch of %d at %dx%dx%d needs about %.0f GiB of %g, so it will probably not fit. "
                "`mindone-opensora plan` finds settings that do.",
                *(*worst, peak, cap),
            )

    def kernels_for(self, shapes: Sequence[BatchShape], dynamic: bool) -> kernels.Kernels:
        self.check_shapes(shapes)
        self.warn_if_too_large(shapes)
        runtime = self.settings.runtime
        bounds = kernels.Bounds(max(shape.samples * shape.frames for shape in shapes))
        kernel_set = kernels.select("VAE", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        return kernel_set.for_dynamic_gradients() if dynamic else kernel_set

    def perceptual_term(self, kernel_set: kernels.Kernels) -> PerceptualTerm | None:
        if not self.settings.loss.perceptual_loss_weight:
            return None
        self.perceptual.kernels = kernel_set
        return PerceptualTerm(self.perceptual.network, self.settings.model.vae_micro_batch_size, kernel_set)

    def cropped(self, batch: LoadedBatch) -> np.ndarray:
        """The decoder gives whole multiples of its factor, so the rest could not be compared."""
        assert batch.pixels is not None
        height, width = (side - side % self.downscale for side in batch.pixels.shape[2:4])
        return batch.pixels[:, :, :height, :width]

    def whole_length(self, frames: int) -> int:
        """Return the length to which a clip's last frame is repeated before it is encoded."""
        return frames

    def scorer(self, round_trip: nn.Cell) -> Scorer:
        """One call for each batch, since sharded weights need all ranks in every call."""
        graph = Graph(round_trip, [Field("video", "float32", ("B", 3, "T", "H", "W"))], title="the VAE")

        def score(batch: LoadedBatch, first: int, folder: Path | None) -> list[dict[str, float]]:
            clips = self.cropped(batch)
            frames = clips.shape[1]
            order = np.minimum(np.arange(self.whole_length(frames)), frames - 1)
            videos = to_array(graph({"video": normalise(clips[:, order])}))[:, :, :frames]
            results = []
            for index, (pixels, video) in enumerate(zip(clips, videos, strict=True)):
                restored = to_pixels(video, "dtype")
                results.append(clip_scores(pixels, restored, self.perceptual if self.scores_lpips else None))
                if folder and first + index < self.settings.validation.val_videos:
                    both = np.concatenate([pixels, restored], axis=2)
                    write_numbered(folder, first + index, both, float(batch.fps[index]), batch.names[index])
            return results

        return score


def open_reconstruction(config: TrainConfig, resumed: Fields | None = None) -> Reconstruction:
    """Each family of VAEs has losses of its own, and so a subclass."""
    if not isinstance(config, VaeTrainConfig):
        raise UserError(f"{config.family} trains no VAE, so it has no {config.objective}.", "Leave objective unset.")
    opened: Reconstruction = pkgutil.resolve_name(FAMILIES[config.family].opener)(config, resumed)
    return opened
