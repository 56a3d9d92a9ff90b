"""A control video with its mask and its reference images, as VACE takes them."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.conditioning.asked_controls import check_files, read_control
from mindone_opensora.conditioning.continuation import ContinuingCondition, Seam
from mindone_opensora.conditioning.given_files import fitted_frames, frames_in
from mindone_opensora.conditioning.image_channels import check_last_images, last_image_of
from mindone_opensora.conditioning.made_controls import GENERATE, Control, made_control
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.data.columns import UNDIRECTED, Directions
from mindone_opensora.data.controls import control_files, reference_counts, reference_name, require_directions
from mindone_opensora.data.dataset import Companion, Dataset, presence_of, stacked
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.media.transforms import normalise, on_white_canvas
from mindone_opensora.media.video import probe_clip
from mindone_opensora.media.write import to_pixels, write_lossless
from mindone_opensora.modeling.autoencoder import Autoencoder, draw_latents
from mindone_opensora.modeling.request import (
    LAST_IMAGE,
    MASK,
    REFERENCE_IMAGES,
    REFERENCES,
    VIDEO,
    Files,
    SampleBatch,
    SampleRequest,
    SampleSettings,
)
from mindone_opensora.weights.formats import Fields

# What a cache holds of a clip:
_LATENTS = "control_latents"  # [controls, 2C, T, h, w]: of what is kept, and of what is generated
_MASKS = "control_masks"  # uint8 [controls, T, H, W]: one frame for each latent frame
_REFERENCES = "reference_latents"  # [C, references, h, w]


class ControlVideo(ContinuingCondition):
    """The input `control` has the latents of what is kept and of what is generated, and then the mask's pixels.

    References come before the video's frames, the last one first. `control_scales` has a factor for each hint.
    A row of a table that names no file gets a control of each kind in `made`, and a step draws one of them.
    """

    columns = Directions._fields
    accepted = (VIDEO, MASK, REFERENCE_IMAGES, REFERENCES, LAST_IMAGE)

    def __init__(self, vae: Autoencoder, count_hints: Callable[[], int], made: Sequence[str]) -> None:
        """The hints are counted at each use, since a check may cut the network down to one block."""
        super().__init__(vae)
        self.count_hints, self.made = count_hints, list(made)
        # Of the tables that it has been shown:
        self._reference_counts: set[int] = set()
        self._makes_none = False
        self._grey_latents = lru_cache(8)(lambda shape: self._encoded(np.zeros(shape, np.float32)))

    @property
    def example_share(self) -> float:
        return 1.0

    @property
    def varies_shapes(self) -> bool:
        return len(self._reference_counts) > 1

    @property
    def most_references(self) -> int:
        return max(self._reference_counts, default=0)

    def companions(self, dataset: Dataset, data: DataConfig) -> dict[str, Companion]:
        return control_files(dataset, data)

    def expect(self, dataset: Dataset, data: DataConfig) -> None:
        files = {name: each for name, each in dataset.companions.items() if each.is_optional}
        self._makes_none = not require_directions(dataset, data, files, self.made)
        self._reference_counts |= reference_counts(dataset, data)

    def made_up_companions(self, shape: BatchShape, pixels_of: Callable[[BatchShape], np.ndarray]) -> Batch:
        still = shape._replace(frames=1)
        media = {"control": pixels_of(shape)} | {
            reference_name(n): pixels_of(still) for n in range(self.most_references)
        }
        return media | {presence_of(name): np.ones(shape.samples, bool) for name in media}

    def cache_key(self) -> Fields:
        return {"made_controls": self.made}

    def _encoded(self, video: np.ndarray) -> np.ndarray:
        return self.vae.space.normalise(draw_latents(self.vae.moments(video[None]), None))[0]

    def _latents(self, control: Control) -> np.ndarray:
        """Grey has latents too, and one of the two halves is often nothing else."""
        halves = (control.video * chosen for chosen in (~control.generated, control.generated))
        return np.concatenate(
            [self._encoded(half) if half.any() else self._grey_latents(half.shape) for half in halves]
        )

    def _sampled(self, mask: np.ndarray) -> np.ndarray:
        """The frames are evenly spaced, as in the original, and so are not those that the latents stand for."""
        count = self.vae.space.latent_frames(len(mask))
        return mask[(2 * np.arange(count) + 1) * len(mask) // (2 * count)]

    def _reference_latents(self, images: Sequence[np.ndarray], size: Sequence[int]) -> np.ndarray:
        none = np.zeros((self.vae.space.channels, 0, *self.vae.space.latent_size(1, *size)[1:]), np.float32)
        return np.concatenate([none, *(self._encoded(normalise(image[None])) for image in reversed(images))], 1)

    def _input(self, latents: np.ndarray, mask: np.ndarray, references: np.ndarray) -> np.ndarray:
        _, frames, rows, columns = latents.shape
        side = self.vae.downscale
        cells = mask.reshape(frames, rows, side, columns, side).transpose(2, 4, 0, 1, 3)
        video = np.concatenate((latents, cells.reshape(-1, frames, rows, columns) / np.float32(GENERATE)))
        return np.concatenate((np.pad(references, ((0, len(video) - len(references)), *[(0, 0)] * 3)), video), 1)

    def _files_of(self, media: Batch, row: int) -> dict[str, np.ndarray]:
        return {
            name: rows[row]
            for name, rows in media.items()
            if presence_of(name) in media and media[presence_of(name)][row]
        }

    def _controls(self, pixels: np.ndarray, files: Batch) -> list[Callable[[], Control]]:
        """Each is made when it is called, as it takes a gigabyte at 720p. Random masks follow from the pixels."""
        mask = files["mask"][..., 0] if "mask" in files else None
        if "control" in files:
            return [lambda: Control.of(files["control"], mask)]
        if files:
            return [lambda: Control.blank(*pixels.shape[:3]) if mask is None else Control.of(pixels, mask).greyed()]
        seed = zlib.crc32(pixels[0].tobytes())
        return [
            partial(made_control, pixels, kind, generator(seed, "controls", place))
            for place, kind in enumerate(self.made)
        ]

    def encode(self, media: Batch) -> Batch:
        rows: dict[str, list[np.ndarray]] = {_LATENTS: [], _MASKS: [], _REFERENCES: []}
        for row, pixels in enumerate(media["pixels"]):
            files = self._files_of(media, row)
            controls = (make() for make in self._controls(pixels, files))
            latents, masks = zip(*((self._latents(each), self._sampled(each.mask)) for each in controls), strict=True)
            images = [files[name][0] for name in map(reference_name, range(len(files))) if name in files]
            rows[_LATENTS].append(np.stack(latents))
            rows[_MASKS].append(np.stack(masks))
            rows[_REFERENCES].append(self._reference_latents(images, pixels.shape[1:3]))
        return {name: stacked(own) for name, own in rows.items()}

    def encoded_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        channels, (frames, *size) = self.vae.space.channels, self.vae.space.latent_size(*shape[1:])
        return {
            _LATENTS: (shape.samples, 1, 2 * channels, frames, *size),
            _MASKS: (shape.samples, 1, frames, shape.height, shape.width),
            _REFERENCES: (shape.samples, channels, self.most_references, *size),
        }

    def encoded_bytes(self, shape: BatchShape, of_a_float: int) -> int:
        values = {name: math.prod(size) for name, size in self.encoded_shapes(shape).items()}
        controls = 1 if self._makes_none else len(self.made)
        return controls * (of_a_float * values[_LATENTS] + values[_MASKS]) + of_a_float * values[_REFERENCES]

    def pictures(self, encoded: Batch, frames: int, number: int) -> list[np.ndarray]:
        """The control, its mask and the references. Samples take turns in showing their made controls."""
        chosen = number % len(encoded[_LATENTS])
        kept, generated = (self.vae.decode(half, frames) for half in np.split(encoded[_LATENTS][chosen], 2))
        control = (kept.astype(np.int16) + generated - GENERATE // 2).clip(0, 255).astype(np.uint8)  # one is grey
        masks, references = encoded[_MASKS][chosen], encoded[_REFERENCES]
        mask = masks[np.arange(frames) * len(masks) // frames, :, :, None].repeat(3, -1)
        stills = (self.vae.decode(references[:, [place]], 1) for place in reversed(range(references.shape[1])))
        return [control, mask, *(still.repeat(frames, 0) for still in stills)]

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        inputs, references = [], given[_REFERENCES]
        for latents, masks, own in zip(given[_LATENTS], given[_MASKS], references, strict=True):
            chosen = rng.integers(len(latents))
            inputs.append(self._input(latents[chosen], masks[chosen], own))
        return {
            "control": np.stack(inputs),
            "control_scales": np.ones(self.count_hints(), np.float32),
            "latents": np.concatenate((references, drawn["latents"]), 2),
            "noise": np.concatenate((rng.standard_normal(references.shape, np.float32), drawn["noise"]), 2),
            "x_mask": np.pad(drawn["x_mask"], ((0, 0), (references.shape[2], 0)), constant_values=True),
        }

    def example(self, dataset: Dataset, clip: int, view: View, folder: Path, number: int) -> Files:
        read = dataset.read_companions(clip, view, None, cached=True)
        files = self._files_of({name: values[None] for name, values in read.items()}, 0)
        controls = self._controls(read_window(dataset.file(clip), view).values, files)
        control, written = controls[number % len(controls)](), {}
        for key, pixels in ((VIDEO, to_pixels(control.video)), (MASK, control.mask[..., None].repeat(3, -1))):
            written[key] = (write_lossless(folder / "controls" / f"{number:03d}-{key}", pixels),)
        images = tuple(dataset.local_path(name, folder) for name in dataset.directions.get(clip, UNDIRECTED).references)
        return written | ({REFERENCE_IMAGES: images} if images else {})

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        check_files(request, settings, options.make_control)
        check_last_images(request, settings, options.loop, is_required=False)
        count, hints = np.size(options.conditioning_scale), self.count_hints()
        if count not in (1, hints):
            raise UserError(f"conditioning_scale has {count} numbers.", f"Give one, or one for each of {hints} blocks.")

    def leading_frames(self, request: SampleRequest) -> int:
        return len(request.files.get(REFERENCE_IMAGES, ()))

    def _asked(self, batch: SampleBatch, place: int) -> Control:
        settings, request = batch.settings, batch.requests[place]
        start = Seam.of(self.vae, settings, batch.options).start(len(batch.earlier))
        control, opening = (
            read_control(request, settings, batch.options.make_control, start),
            self.carried(batch, place),
        )
        if opening is None and request.references:
            opening = fitted_frames(path := request.references[0], settings, 0, probe_clip(path).num_frames)
        if opening is not None:
            control.keep(0, opening)
        if last := last_image_of(batch, request):
            control.keep(settings.frames - 1, fitted_frames(last, settings))
        return control

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        size, inputs, sources = batch.settings.size, [], start["source"].copy() if "source" in start else None
        for place, request in enumerate(batch.requests):
            images = [on_white_canvas(next(frames_in(path)), size) for path in request.files.get(REFERENCE_IMAGES, ())]
            control, references = self._asked(batch, place), self._reference_latents(images, size)
            inputs.append(self._input(self._latents(control), self._sampled(control.mask), references))
            if sources is not None:
                sources[place, :, : len(images)] = references
        scales = np.full(self.count_hints(), batch.options.conditioning_scale, np.float32)
        return {"control": np.stack(inputs), "control_scales": scales} | (
            {} if sources is None else {"source": sources}
        )
