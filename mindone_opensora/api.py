"""The Python API for sampling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend import card, device
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, options_of, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator, open_generator

_OPTIONS = options_of(SampleConfig)
_OF_THE_COMMAND = {
    *("ckpt_path", "captions", "prompt_path", "text_embed_folder", "use_parallel", "sequence_parallel_shards"),
    *("output_path", "save_latent", "use_vae_decode", "save_format", "save_fps"),
}
_OF_LOADING = {
    *("use_ema", "model_path", "ckpt_path_2", "image_encoder_path"),
    *("lora_path", "lora_strength", "lora_path_2", "lora_strength_2"),
} | {name for name, option in _OPTIONS.items() if option.section in ("runtime", "vae", "text")} - {"vae_tile_size"}
_DIFFUSERS_NAMES = {"num_inference_steps": "sampling_steps", "num_videos_per_prompt": "num_samples"}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _layer(origin: str, options: dict[str, Any]) -> Layer:
    settings = {_DIFFUSERS_NAMES.get(name, name): _plain(value) for name, value in options.items()}
    if foreign := sorted(settings.keys() & _OF_THE_COMMAND):
        raise UserError(f"{origin} does not take {foreign[0]}.", "It belongs to `mindone-opensora sample`.")
    for name in ("reference_path", "mask_strategy"):
        if isinstance(settings.get(name), str):
            settings[name] = [settings[name]]
    if {"height", "width"} & settings.keys():
        settings["image_size"] = [settings.pop("height", None), settings.pop("width", None)]
        if None in settings["image_size"]:
            raise UserError(f"{origin} has only one of height and width.", "Give both, or resolution.")
    return Layer(origin, settings)


class Pipeline:
    """`Pipeline.from_pretrained(path)(prompt)` gives frames. Both take the options of `sample` as keywords."""

    def __init__(self, _generator: Generator, _layers: list[Layer], _keeps_text_encoder: bool) -> None:
        self._generator, self._layers, self._keeps_text_encoder = _generator, _layers, _keeps_text_encoder

    @classmethod
    def from_pretrained(cls, path: str | Path, *, keep_text_encoder: bool = False, **options: Any) -> "Pipeline":
        """`path` is a run's folder, a weight file or folder, or a hub name.

        This sets MindSpore's mode, and its device unless the process uses one already.
        T5 is freed before each denoising and loaded again for the next call, unless `keep_text_encoder` is set.
        """
        layers = [Layer("from_pretrained", {"ckpt_path": str(path)}), _layer("from_pretrained", options)]
        config = resolve(SampleConfig, layers)
        device.start(config.runtime)
        card.open_card()
        return cls(open_generator(config), layers, keep_text_encoder)

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        progress_bar: bool = True,
        latents: np.ndarray | None = None,
        **options: Any,
    ) -> np.ndarray:
        """Return uint8 [T, H, W, 3]. For a list of prompts, or with `num_samples`, [videos, T, H, W, 3].

        `latents` [videos, C, T, h, w] are the starting noise, which otherwise follows from the seed and the prompt.
        """
        layer = _layer("The call", options)
        if fixed := sorted(layer.settings.keys() & _OF_LOADING):
            raise UserError(f"{fixed[0]} cannot change between calls.", "Pass it to from_pretrained.")
        prompts = Layer("The call", {"captions": [prompt] if isinstance(prompt, str) else prompt})
        generation = Generation(self._generator, resolve(SampleConfig, [*self._layers, layer, prompts]), latents)
        embeddings = generation.embed(generation.requests, self._keeps_text_encoder)
        batches = generation.batches(generation.requests)
        with generation.progress(len(batches), progress_bar):
            videos = [video for batch in batches for video in generation.videos(batch, embeddings)]
        return videos[0] if isinstance(prompt, str) and len(videos) == 1 else np.stack(videos)
