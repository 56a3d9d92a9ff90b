"""The Python API for sampling."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mindone_opensora.backend import card, device, fast_kernels
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.config.load import Layer, options_with, resolve
from mindone_opensora.config.sampling import PER_PROMPT, SampleConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.media.frames import as_frames, as_mask, is_one_frame
from mindone_opensora.media.write import write_lossless
from mindone_opensora.modeling.request import LAST_IMAGE, MASK, REFERENCE_IMAGES, REFERENCES, VIDEO
from mindone_opensora.sampling.generation import Callback, Generation, progress
from mindone_opensora.sampling.generator import LoadingGenerator, open_generator

_OF_THE_COMMAND = options_with(SampleConfig, Trait.COMMAND)
_OF_LOADING = options_with(SampleConfig, Trait.LOADING)
_DIFFUSERS_NAMES = {
    "num_inference_steps": "sampling_steps",
    "num_videos_per_prompt": "num_samples",
    "image": "reference_path",
}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, os.PathLike) else value


def _are_frames(given: list[Any]) -> bool:
    """Whether a list is one video, as diffusers takes it, and not an entry for each prompt."""
    return bool(given) and all(map(is_one_frame, given))


def _layer(origin: str, options: dict[str, Any]) -> Layer:
    for other, name in _DIFFUSERS_NAMES.items():
        if other in options and name in options:
            raise UserError(f"{origin} has both {other} and {name}, which are one option.", "Keep one.")
    settings = {_DIFFUSERS_NAMES.get(name, name): _plain(value) for name, value in options.items()}
    if foreign := sorted(settings.keys() & _OF_THE_COMMAND):
        raise UserError(f"{origin} does not take {foreign[0]}.", "It belongs to `mindone-opensora sample`.")
    for name in settings.keys() & {*PER_PROMPT, REFERENCE_IMAGES}:
        if not isinstance(settings[name], list) or (name in (VIDEO, MASK) and _are_frames(settings[name])):
            settings[name] = [] if settings[name] is None else [settings[name]]
    return Layer(origin, settings)


def _under(loaded: Layer, call: Layer) -> Layer:
    """The loaded LoRAs' strengths are not for those that a call names."""
    replaced = {name.replace("path", "strength") for name in call.settings.keys() & {"lora_path", "lora_path_2"}}
    return Layer(loaded.origin, {name: value for name, value in loaded.settings.items() if name not in replaced})


def _with_files(layer: Layer, folder: Path) -> Layer:
    """Write pictures that are in memory to files, without loss, so that they are read as any other."""

    def file_of(given: Any, option: str) -> str:
        if given is None or isinstance(given, str):
            return given or ""
        frames = (
            as_mask(given) if option == MASK else as_frames(given, "A reference" if option == REFERENCES else option)
        )
        name = hashlib.sha256(str(frames.shape).encode() + frames.tobytes()).hexdigest()  # the same picture is one file
        return str(write_lossless(folder / name, frames))

    settings = dict(layer.settings)
    for option in settings.keys() & {VIDEO, MASK}:
        settings[option] = [file_of(entry, option) for entry in settings[option]]
    for option in settings.keys() & {REFERENCES, LAST_IMAGE, REFERENCE_IMAGES}:
        entries = [entry if isinstance(entry, list) else [entry] for entry in settings[option]]
        if option == REFERENCE_IMAGES and len(entries) > 1 and any(isinstance(each, list) for each in settings[option]):
            raise UserError(
                "reference_images holds several lists.", "Give one for all prompts, or make a call for each."
            )
        settings[option] = [";".join(file_of(each, option) for each in entry) for entry in entries]
    return Layer(layer.origin, settings)


class Pipeline:
    """`Pipeline.from_pretrained(path)(prompt)` gives frames. Both take the options of `sample` as keywords."""

    def __init__(
        self, _generator: LoadingGenerator, _layers: list[Layer], _keeps_text_encoder: bool, _fast: bool = False
    ) -> None:
        self._generator, self._layers, self._keeps_text_encoder = _generator, _layers, _keeps_text_encoder
        self._has_fast_kernels = _fast

    @classmethod
    def from_pretrained(cls, path: str | Path, *, keep_text_encoder: bool = False, **options: Any) -> "Pipeline":
        """`path` is a run's folder, a weight file or folder, or a hub name.

        This sets MindSpore's mode, and its device unless the process uses one already.
        T5 is freed before each denoising and loaded again for a new prompt, unless `keep_text_encoder` is set.
        """
        layers = [Layer("from_pretrained", {"ckpt_path": str(path)}), _layer("from_pretrained", options)]
        with interruptible(), fast_kernels.using(None), TemporaryDirectory() as folder:
            config = resolve(SampleConfig, [_with_files(layer, Path(folder)) for layer in layers])
            device.start(config.runtime, owns_process=False)
            verdict = kernel_trial.for_sampling(config)
            card.open_card()
            kernel_trial.agree(verdict)
            return cls(open_generator(config), layers, keep_text_encoder, fast_kernels.in_use())

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        progress_bar: bool = True,
        latents: np.ndarray | None = None,
        callback: Callback | None = None,
        **options: Any,
    ) -> np.ndarray:
        """Return uint8 [T, H, W, 3]. For a list of prompts, or with `num_samples`, [videos, T, H, W, 3].

        `latents` [videos, C, T, h, w] are the starting noise, which otherwise follows from the seed and the prompt.
        `callback(step, steps, latents)` is called after each step of each batch, and counts from 1.
        """
        layer = _layer("The call", options)
        if fixed := sorted(layer.settings.keys() & _OF_LOADING):
            raise UserError(f"{fixed[0]} cannot change between calls.", "Pass it to from_pretrained.")
        if callback is not None and not callable(callback):
            raise UserError(f"callback is {callback!r:.60}.", "Give a function of step, steps and latents.")
        prompts = Layer("The call", {"captions": [prompt] if isinstance(prompt, str) else prompt})
        runtime, own_kernels = device.running_as(self._generator.runtime), fast_kernels.using(self._has_fast_kernels)
        with interruptible(), runtime, own_kernels, TemporaryDirectory() as folder:
            loaded = [_under(each, layer) for each in self._layers]
            layers = [_with_files(each, Path(folder)) for each in (*loaded, layer)]
            config = resolve(SampleConfig, [*layers, prompts])
            self._generator.change_loras(config.sampling)
            generation = Generation(self._generator, config, latents=latents, keeps_videos=True)
            embeddings = generation.embed(generation.requests, self._keeps_text_encoder)
            batches = generation.batches(generation.requests)
            with progress([generation] * len(batches), progress_bar, callback):
                videos = [video for batch in batches for video in generation.videos(batch, embeddings)]
        return videos[0] if isinstance(prompt, str) and len(videos) == 1 else np.stack(videos)
