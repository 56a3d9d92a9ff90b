"""A first and a last frame, given to the denoiser in further channels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.continuation import ContinuingCondition
from mindone_opensora.conditioning.given_files import cropped, frames_in, require_image, resized
from mindone_opensora.conditioning.images import StartImage
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling.autoencoder import Autoencoder, draw_latents
from mindone_opensora.modeling.encoders import ImageTokenizer
from mindone_opensora.modeling.request import LAST_IMAGE, REFERENCES, Files, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.weights.formats import Fields

_BOTH_ENDS = "both_ends"  # in a cache, the latents of a clip's first and last frames with grey ones between


def check_last_images(request: SampleRequest, settings: SampleSettings, loops: int, is_required: bool) -> None:
    paths = request.files.get(LAST_IMAGE, ())
    if len(paths) != loops and (is_required or len(paths) > 1):
        remedy = 'Give one for each, joined by ";"' + ("." if is_required else ", or one for the very end.")
        raise UserError(f"{LAST_IMAGE} has {len(paths)} image(s), and loop is {loops}.", remedy)
    if paths and settings.frames == 1:
        raise UserError(f"One frame cannot have a {LAST_IMAGE} besides.", "Raise num_frames.")
    for path in paths:
        require_image(path, LAST_IMAGE)


def last_image_of(batch: SampleBatch, request: SampleRequest) -> Path | None:
    """Return the one on which this loop ends."""
    paths, loops_left = request.files.get(LAST_IMAGE, ()), batch.options.loop - len(batch.earlier)
    return paths[-loops_left] if len(paths) >= loops_left else None


class ImageChannels(StartImage, ContinuingCondition):
    """The input `image` has channels that mark the given frames, and then the latents of those among grey ones.

    With an image encoder there is also the input `image_tokens`.
    """

    def __init__(self, vae: Autoencoder, mask_channels: int, tokenizer: ImageTokenizer | None) -> None:
        super().__init__(vae)
        self.mask_channels, self.tokenizer = mask_channels, tokenizer
        self.encoders = (tokenizer,) if tokenizer else ()

    def cache_key(self) -> Fields:
        return {"image_conditions": self.tokenizer.settings if self.tokenizer else "latents"}

    def _latents(self, opening: np.ndarray, frames: int, last: np.ndarray | None = None) -> np.ndarray:
        """Encode one video that begins with these frames, and may end on that one."""
        video = np.zeros((3, frames, *opening.shape[1:3]), np.float32)
        video[:, : len(opening)] = normalise(opening)
        if last is not None:
            video[:, -1:] = normalise(last[None])
        return self.vae.space.normalise(draw_latents(self.vae.moments(video[None]), None))[0]

    def _marked(self, latents: np.ndarray, opening: int = 1, has_last: bool = False) -> np.ndarray:
        """A latent frame has a mark for each of its frames, and the first one for its only frame in all."""
        marks = np.zeros(latents.shape[1] * self.mask_channels, np.float32)
        marks[: self.mask_channels + opening - 1] = 1
        marks[-1] = marks[-1] or has_last
        by_channel = marks.reshape(-1, self.mask_channels).T[:, :, None, None]
        return np.concatenate((np.broadcast_to(by_channel, (self.mask_channels, *latents.shape[1:])), latents))

    def _tokens(self, images_of_each: Sequence[Sequence[np.ndarray]]) -> Batch:
        if not self.tokenizer:
            return {}
        return {"image_tokens": np.stack([np.concatenate(self.tokenizer.tokens(own)) for own in images_of_each])}

    def _in_tokens(self, first: np.ndarray, last: np.ndarray | None) -> list[np.ndarray]:
        return [first]

    def encode(self, media: Batch) -> Batch:
        clips = media["pixels"]
        latents = np.stack([self._latents(clip[:1], len(clip)) for clip in clips])
        return {"image": latents} | self._tokens([clip[:1] for clip in clips])

    def encoded_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        space = self.vae.space
        shapes: dict[str, tuple[int, ...]] = {"image": (shape.samples, space.channels, *space.latent_size(*shape[1:]))}
        if self.tokenizer:
            shapes["image_tokens"] = (shape.samples, *self.tokenizer.token_shape)
        return shapes

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        tokens = {"image_tokens": given["image_tokens"]} if self.tokenizer else {}
        return {"image": np.stack([self._marked(latents) for latents in given["image"]])} | tokens

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        settings, inputs, shown = batch.settings, [], []
        for place, request in enumerate(batch.requests):
            opening, path = self.carried(batch, place), last_image_of(batch, request)
            first = cropped(next(frames_in(request.references[0])), settings) if opening is None else opening[0]
            opening = resized(first, settings.size)[None] if opening is None else opening
            last = cropped(next(frames_in(path)), settings) if path else None
            latents = self._latents(opening, settings.frames, None if last is None else resized(last, settings.size))
            inputs.append(self._marked(latents, len(opening), bool(path)))
            shown.append(self._in_tokens(first, last))
        tokens = self._tokens(shown)
        if self.tokenizer:
            self.tokenizer.move_to_host()
        return {"image": np.stack(inputs)} | tokens


class FirstAndLastFrame(ImageChannels):
    """This share of the training clips is given its last frame too. An image encoder needs both, always."""

    accepted, example_options = (REFERENCES, LAST_IMAGE), ("last_frame_probability",)

    def __init__(self, vae: Autoencoder, mask_channels: int, tokenizer: ImageTokenizer | None, share: float) -> None:
        super().__init__(vae, mask_channels, tokenizer)
        self.share = 1.0 if tokenizer else share
        self.required = self.accepted if tokenizer else (REFERENCES,)

    def cache_key(self) -> Fields:
        """Entries that lack the first frame alone must not serve a run that needs it."""
        if self.share == 1:
            return {"image_conditions": [_BOTH_ENDS, super().cache_key()]}
        return super().cache_key() | ({_BOTH_ENDS: True} if self.share else {})

    def _in_tokens(self, first: np.ndarray, last: np.ndarray | None) -> list[np.ndarray]:
        return [first] if last is None else [first, last]

    def encode(self, media: Batch) -> Batch:
        clips = media["pixels"]
        encoded = super().encode(media) if self.share < 1 else self._tokens([clip[[0, -1]] for clip in clips])
        if self.share:
            encoded[_BOTH_ENDS] = np.stack([self._latents(clip[:1], len(clip), clip[-1]) for clip in clips])
        return encoded

    def encoded_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        shapes = super().encoded_shapes(shape)
        if self.share:
            shapes[_BOTH_ENDS] = shapes["image"] if self.share < 1 else shapes.pop("image")
        if self.tokenizer:
            tokens, channels = self.tokenizer.token_shape
            shapes["image_tokens"] = (shape.samples, 2 * tokens, channels)
        return shapes

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        if not self.share:  # and nothing is drawn, as in a run that knows of no last frame
            return super().for_training(given, drawn, rng)
        has_last = rng.random(len(drawn["latents"])) < self.share
        rows = [self._marked(given[_BOTH_ENDS if has else "image"][row], 1, has) for row, has in enumerate(has_last)]
        return {"image": np.stack(rows)} | ({"image_tokens": given["image_tokens"]} if self.tokenizer else {})

    def example(self, dataset: Dataset, clip: int, view: View, folder: Path, number: int) -> Files:
        files = dict(super().example(dataset, clip, view, folder, number))
        if view.shape[0] > 1 and int((number + 1) * self.share) > int(number * self.share):  # for that share of them
            files[LAST_IMAGE] = (folder / "last-frames" / f"{number:03d}.png",)
            write_clip(files[LAST_IMAGE][0], read_window(dataset.file(clip), view).values[-1:], 1)
        return files

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        super().check(request, settings, options)
        check_last_images(request, settings, options.loop, LAST_IMAGE in self.required)
