"""The ways in which a video starts from an image."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.given_files import fitted_frames
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.data.cache.recorded import RecordedDataset
from mindone_opensora.data.dataset import Companion, Dataset
from mindone_opensora.data.table import locate
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.data.windows import View
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.media.transforms import Size, fit_frames, normalise
from mindone_opensora.media.video import open_clip
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling.autoencoder import Autoencoder, sample_latents
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.request import REFERENCES, Files, SampleBatch, SampleRequest, SampleSettings

# The logarithm of the deviation of the noise on a training image is normal, with this mean and deviation.
IMAGE_NOISE = (-3.0, 0.5)


def listed_images(image_list: Path, count: int, partner: str | Path, encoding: str | None) -> list[Path]:
    """Return one for each of the `count` lines of the list `partner`. All are opened, so that none fails mid-run."""
    paths = [locate(image_list.parent, name) for name in filled_lines(image_list, encoding)]
    if len(paths) != count:
        raise UserError(
            f"{image_list} lists {len(paths)} images, but {partner} has {count} entries.", f"List exactly {count}."
        )
    for path in dict.fromkeys(paths):
        open_clip(path)
    return paths


def _fitted(file: ClipFile, size: Size, transform: str) -> np.ndarray:
    """Return the first frame as a clip, uint8 [1, H, W, 3]."""
    source = open_clip(file)
    return fit_frames(source.frames([0]), 1, size, transform, source.is_still)


class StartImage(Condition):
    accepted: tuple[str, ...] = (REFERENCES,)
    required: tuple[str, ...] = (REFERENCES,)

    def __init__(self, vae: Autoencoder) -> None:
        self.vae = vae

    def example(self, dataset: Dataset, clip: int, view: View, folder: Path, number: int) -> Files:
        path = folder / "first-frames" / f"{number:03d}.png"
        write_clip(path, _fitted(dataset.file(clip), tuple(dataset.sizes[clip, 1:]), "stretch"), 1)
        return {REFERENCES: (path,)}

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        if len(request.references) > 1:
            raise UserError(f"This model takes one image in {REFERENCES}, not {len(request.references)}.", "Keep one.")
        for path in request.references:
            open_clip(path)


def noisy_images(images: np.ndarray, log_deviation: float, noise: np.ndarray) -> np.ndarray:
    """Return what training encodes in place of images in [-1, 1]. One draw from `IMAGE_NOISE` serves a whole batch."""
    return images + np.float32(math.exp(log_deviation)) * noise


def _start_of_window(view: View) -> View:
    return view._replace(shape=(1, *view.shape[1:]), stride=1)


def _listed_image(view: View) -> View:
    return _start_of_window(view)._replace(start=0, backend="av")


class NoisedImage(StartImage):
    """The input `image` is one latent frame. Training noises its pixels, so a cache holds those."""

    runs_the_vae = True

    def __init__(self, vae: Autoencoder, scale: Callable[[bool], float]) -> None:
        """`scale` gives the factor on the latent, in sampling if it is given True."""
        super().__init__(vae)
        self.scale = scale

    def companions(self, dataset: Dataset, data: DataConfig) -> dict[str, Companion]:
        if data.image_list:
            count = len(dataset) + len(dataset.rejected)
            images = listed_images(data.image_list, count, str(data.csv_path), data.table_encoding)
            listed = dataclasses.replace(dataset, names=[str(images[row].absolute()) for row in dataset.rows], cuts={})
            return {"start_image": Companion(listed, _listed_image, is_cached=False)}
        # Without a cache, the clips' own pixels hold the first frame already.
        return {"start_image": Companion(dataset, _start_of_window, is_cached=False)} if data.cache_folder else {}

    def expect(self, dataset: Dataset, data: DataConfig) -> None:
        if isinstance(dataset, RecordedDataset) and "start_image" not in dataset.companions:
            raise UserError(
                f"The cache {data.cache_folder} lacks the images that this model starts from.",
                "Run `cache` with this config.",
            )

    def made_up_companions(self, shape: BatchShape, pixels_of: Callable[[BatchShape], np.ndarray]) -> Batch:
        return {"start_image": pixels_of(shape._replace(frames=1))}

    def encoded_bytes(self, shape: BatchShape, of_a_float: int) -> int:
        return 3 * shape.samples * shape.height * shape.width

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        images = normalise(given["start_image"] if "start_image" in given else given["pixels"][:, :1])
        noisy = noisy_images(images, rng.normal(*IMAGE_NOISE), rng.standard_normal(images.shape, np.float32))
        return {"image": sample_latents(self.vae.moments(noisy), rng) * self.scale(False)}

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        settings, latents = batch.settings, []
        transform = "stretch" if settings.stretches_images else "area_crop"
        for request, source in zip(batch.requests, batch.sources, strict=True):
            moments = self.vae.moments(_fitted(request.references[0], settings.size, transform)[None])
            latents.append(sample_latents(moments, source(settings.steps + 1)) * self.scale(True))
        return {"image": np.concatenate(latents)}


class CleanFirstFrame(StartImage):
    """The first latent frame is left without noise: in this share of the training clips, and if a request has one."""

    required, example_options = (), ("first_frame_probability",)

    def __init__(self, vae: Autoencoder, probability: float) -> None:
        super().__init__(vae)
        self.probability = probability

    @property
    def example_share(self) -> float:
        return self.probability

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        is_noisy = drawn["x_mask"].copy()
        count, frames = is_noisy.shape
        is_noisy[:, 0] = (rng.random(count) >= self.probability) | (frames == 1)
        return {"x_mask": is_noisy}

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        latents, edit_ratios = start["latents"].copy(), start["edit_ratios"].copy()
        for place, request in enumerate(batch.requests):
            if request.references:
                image = fitted_frames(request.references[0], batch.settings)
                latents[place, :, :1], edit_ratios[place, 0] = self.vae.encode(image), 0
        return {"latents": latents, "edit_ratios": edit_ratios}
