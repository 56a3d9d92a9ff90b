"""What surrounds CogVideoX's transformer, in training and in sampling: its encoders, schedule and sampler."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from mindspore import nn

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.families.cogvideox import diffusion
from mindone_opensora.families.cogvideox.codec import CogVideoXCodec
from mindone_opensora.families.cogvideox.formats import SNR_SHIFTS, VAE
from mindone_opensora.families.cogvideox.options import PipelineConfig
from mindone_opensora.families.cogvideox.vae import PRESETS, CogVideoXVAEConfig
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.families.opensora.options import TextConfig
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling import loading, tokenizer
from mindone_opensora.modeling.encoders import FrozenEncoder, TextEncoder
from mindone_opensora.weights import pipeline


def _source(config: PipelineConfig, option: str, part: str) -> str:
    if given := getattr(config, option):
        return str(given)
    if not config.model_path:
        raise UserError(f"Neither model_path nor {option} is set.", "Name a diffusers pipeline with --model_path.")
    return pipeline.part_source(config.model_path, part)


def schedule_of(config: PipelineConfig) -> diffusion.Schedule:
    if config.model_path:
        fields = pipeline.scheduler_config(config.model_path)
        return loading.parse_architecture(diffusion.Schedule, fields, f"The scheduler of {config.model_path}")
    if not config.preset:
        raise UserError("Neither model_path nor preset is set.", "Name a diffusers pipeline with --model_path.")
    return diffusion.Schedule(snr_shift_scale=SNR_SHIFTS[config.preset])


class PromptEncoder(TextEncoder):
    """Prompts are taken as they are, and padded to `max_tokens` with tokens that T5 attends to like any other."""

    def __init__(self, config: PipelineConfig, max_tokens: int) -> None:
        source = _source(config, "t5_model_name_or_path", "text_encoder")
        super().__init__(TextConfig(t5_model_name_or_path=source, t5_dtype=config.t5_dtype), max_tokens)
        self.settings = {"max_tokens": max_tokens, "attends_to_padding": True}
        self._pipeline = None if config.t5_model_name_or_path else config.model_path

    @property
    def vocabulary_file(self) -> Path:
        return pipeline.tokenizer_file(self._pipeline) if self._pipeline else super().vocabulary_file

    def embed(self, captions: Sequence[str]) -> list[np.ndarray]:
        """[max_tokens, channels] for each caption."""
        ids, _ = tokenizer.tokenize(self.vocabulary, captions, self.max_tokens, pad_to_max=True)
        return list(to_array(self._graph({"input_ids": ids, "attention_mask": np.ones_like(ids)})))


class ClipEncoder(FrozenEncoder):
    kind, title = VAE, "VAE"
    presets = PRESETS

    def __init__(self, config: PipelineConfig) -> None:
        source = _source(config, "vae_checkpoint", "vae")
        super().__init__(source, config.vae_dtype, {"enable_tiling": config.enable_tiling})

    @property
    def space(self) -> CogVideoXVAEConfig:
        return self.architecture

    @cached_property
    def codec(self) -> CogVideoXCodec:
        return CogVideoXCodec(self.load(kernels.select(self.title, self.precision)), self.settings["enable_tiling"])

    def moments(self, pixels: np.ndarray) -> np.ndarray:
        return self.codec.moments(pixels)

    def image_latents(self, images: np.ndarray, rng: np.random.Generator, sampling: bool) -> np.ndarray:
        """Clips of one frame to the transformer's `image`."""
        moments = self.moments(images)
        noise = rng.standard_normal(moments[:, ::2].shape, np.float32)
        return draw_latents(moments, noise) * self.space.image_scale(sampling)

    def decode(self, latent: np.ndarray, frames: int, tile_size: int | None = None) -> np.ndarray:
        """Scaled latents [C, t, h, w] to uint8 [frames, H, W, 3]."""
        if tile_size:
            raise UserError("CogVideoX's VAE has tiles of its own.", "Leave vae_tile_size unset.")
        return to_pixels(self.codec.decode(latent[None] / self.space.scaling_factor)[0, :, :frames])

    def release(self) -> None:
        if codec := self.__dict__.pop("codec", None):
            device.discard(codec.vae.get_parameters())
            self._network = None


class Request(NamedTuple):
    """The defaults are those of upstream's previews."""

    frames: int
    height: int
    width: int
    steps: int = 50
    guidance: float = 6.0
    dynamic_guidance: bool = False
    solver: Literal["ddim", "dpm"] = "dpm"


class VideoSampler:
    def __init__(self, denoiser: nn.Cell, schedule: diffusion.Schedule, vae: CogVideoXVAEConfig) -> None:
        self.denoiser, self.schedule, self.vae = denoiser, schedule, vae
        self._graphs: dict[tuple[int, bool], Graph] = {}

    def _graph(self, frames: int, guided: bool) -> Graph:
        if (frames, guided) not in self._graphs:
            cell = (diffusion.GuidedPrediction if guided else diffusion.Prediction)(self.denoiser, frames)
            self._graphs[frames, guided] = Graph(cell, cell.fields(), dynamic=False)
        return self._graphs[frames, guided]

    def __call__(
        self,
        request: Request,
        text: np.ndarray,
        negative: np.ndarray,
        image: np.ndarray | None,
        noise: Callable[[int], np.random.Generator],
        after_step: Callable[[], object] = lambda: None,
    ) -> np.ndarray:
        """One video's scaled latents [C, t, h, w]. `noise(0)` draws the start, and `noise(n)` the noise of step n."""
        model = self.denoiser.config
        if model.takes_image != (image is not None):
            wanted = "needs an image to start from" if model.takes_image else "takes no image"
            raise UserError(f"This CogVideoX model {wanted}.", "Use the model of the other type.")
        kept, *sides = self.vae.latent_size(*request[:3])
        frames = diffusion.padded_frames(kept, model.patch_frames)
        conditions = {"text": text[None], "negative": negative[None], **model.tables(frames, *sides, sampling=True)}
        if image is not None:
            conditions["image"] = image[None]

        def draw(number: int) -> np.ndarray:
            return noise(number).standard_normal((1, model.out_channels, frames, *sides), np.float32)

        graph = self._graph(frames, request.guidance > 1)
        velocity = diffusion.guided(graph, conditions, request.guidance, request.dynamic_guidance, request.steps)
        if request.solver == "dpm":
            steps = diffusion.dpm_steps(velocity, draw(0), self.schedule, request.steps, lambda step: draw(step + 1))
        else:
            steps = diffusion.ddim_steps(velocity, draw(0), self.schedule, request.steps)
        for latents in steps:
            result = latents
            after_step()
        return result[0, :, -kept:]
