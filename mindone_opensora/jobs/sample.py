"""`sample`: prompts to videos."""

import logging
import re
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.backend import device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.config.families import SampleConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.data import aspect, prompts
from mindone_opensora.media.write import to_pixels, write_clip
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.encoders import TextEncoder, VideoEncoder
from mindone_opensora.recipes.generator import LatentSampler, Request, noise_source, token_bounds
from mindone_opensora.recipes.protocol import BatchShape
from mindone_opensora.weights import run
from mindone_opensora.weights.formats import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the settings and latents that are stored beside a sample


class Item(NamedTuple):
    number: int
    prompt: str
    repeat: int


def _items(config: SampleConfig) -> list[Item]:
    settings = config.sampling
    if settings.captions and settings.prompt_path:
        raise UserError("Both captions and prompt_path are set.", "Keep one of them.")
    texts = prompts.read_prompts(Path(settings.prompt_path)) if settings.prompt_path else settings.captions
    if not texts:
        raise UserError("There is no prompt.", 'Pass --captions "..." or --prompt_path FILE.')
    pairs = [(text, repeat) for text in texts for repeat in range(settings.num_samples)]
    return [Item(number, *pair) for number, pair in enumerate(pairs)]


def _with_run_defaults(config: SampleConfig, weights: Weights) -> SampleConfig:
    """A run knows its encoders and its usual size. What the user has set wins."""
    if weights.folder and (weights.folder / run.RECORD).is_file():
        remembered = run.Checkpoint(weights.folder).record["recipe"]
    else:
        remembered = weights.config.get("sampling_defaults", {})
    if config.video.resolution or "aspect_ratio" in config.video.model_fields_set:
        remembered = {name: value for name, value in remembered.items() if name != "image_size"}
    given = Layer("The settings", config.model_dump(exclude_unset=True))
    return resolve(SampleConfig, [Layer(weights.origin, remembered), given])


def _request(config: SampleConfig) -> Request:
    video, settings = config.video, config.sampling
    if video.image_size and video.resolution:
        raise UserError("Both image_size and resolution are set.", "Keep one, and set the other to None.")
    height, width = video.image_size or aspect.image_size(video.resolution or "240p", video.aspect_ratio)
    frames = aspect.frame_count(video.num_frames or 51)
    timing = (video.fps, settings.sampling_steps, settings.guidance_scale, settings.use_timestep_transform)
    return Request(frames, height, width, *timing)


def _reserve_stem(folder: Path, item: Item, settings: dict[str, Any]) -> Path:
    """Claims a name by creating its settings file, so that nothing is ever overwritten."""
    words = "-".join(re.findall(r"[^\W_]+", item.prompt.lower())[:10]).encode()[:120].decode(errors="ignore")
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        stem = f"{item.number:03d}-{words or 'sample'}" + (f"-{attempt}" if attempt > 1 else "")
        if not any(folder.glob(f"{stem}.*")) and not any(folder.glob(f"{stem}-0*")):
            try:
                (folder / f"{stem}.json").touch(exist_ok=False)
            except FileExistsError:
                continue
            write_json(folder / f"{stem}.json", settings)
            return folder / stem
    raise AssertionError


def _write_video(stem: Path, pixels: np.ndarray, save_format: str | None, fps: float) -> Path:
    save_format = save_format or ("mp4" if len(pixels) > 1 else "png")
    if save_format == "png" and len(pixels) > 1:
        for index in reversed(range(len(pixels))):
            write_clip(path := stem.with_name(f"{stem.name}-{index:05d}.png"), pixels[index : index + 1], fps)
    else:
        write_clip(path := stem.with_suffix(f".{save_format}"), pixels, fps)
    return path


def build_sampler(
    config: SampleConfig, weights: Weights, model: Any, video: VideoEncoder, request: Request, sequence: Group
) -> LatentSampler:
    """The dry run builds its sampler here too."""
    runtime = config.runtime
    guided_batch = BatchShape(2 * config.sampling.batch_size, *request[:3])
    bounds = token_bounds([guided_batch], model, video.architecture, sequence.size)
    kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
    denoiser = loading.load_into(loading.build_network(model, kernel_set, sequence), weights)
    return LatentSampler(denoiser, video.architecture, bool(runtime.dynamic_shapes))


def _check_encoders(model: Any, text: TextEncoder, video: VideoEncoder) -> None:
    for encoder, option, width, wanted in (
        (text, "t5_model_name_or_path", text.architecture.d_model, model.caption_channels),
        (video, "vae_checkpoint", video.architecture.vae_temporal.embed_dim, model.in_channels),
    ):
        if width != wanted:
            raise UserError(
                f"The {encoder.title} {encoder.source} gives {width} channels, and the model takes {wanted}.",
                f"Set --{option} to the one that it was trained with.",
            )
        encoder.check()


def sample(config: SampleConfig) -> list[Path]:
    """Return the files that this rank wrote, in the order of the prompts."""
    items = _items(config)
    device.start(config.runtime)
    topology = join(config.parallel)
    weights = open_weights(config.sampling.ckpt_path, ema=config.sampling.use_ema)
    model = loading.architecture_of(weights, "STDiT3")
    loading.say_which_weights(weights)
    config = _with_run_defaults(config, weights)
    settings, request = config.sampling, _request(config)
    text = TextEncoder(config.text, model.model_max_length)
    video = VideoEncoder(config.vae, config.runtime.enable_flash_attention)
    _check_encoders(model, text, video)
    folder = Path(settings.output_path)
    folder.mkdir(parents=True, exist_ok=True)

    items = items[topology.replica :: topology.replicas]
    suffixes = (settings.aes, settings.flow, settings.camera_motion)
    embeddings = {
        prompt: text.embed([prompts.add_suffixes(prompt, *suffixes)])[0]
        for prompt in dict.fromkeys(item.prompt for item in items)
    }
    text.release()
    sampler = build_sampler(config, weights, model, video, request, topology.sequence)
    batches = [items[start : start + settings.batch_size] for start in range(0, len(items), settings.batch_size)]
    written = []
    with tqdm(total=len(batches) * request.steps, unit="step", disable=not topology.leads, mininterval=1) as bar:
        for batch in batches:
            sources = [noise_source(settings.seed, item.prompt, item.repeat) for item in batch]
            latents = sampler(request, [embeddings[item.prompt] for item in batch], sources, bar.update)
            if not np.isfinite(latents).all():
                raise UserError("Denoising gave values that are not finite.", "Check the weights, or use bf16 or fp32.")
            if topology.sequence.rank == 0:
                written += _save(batch, latents, config, request, video)
    Exchange(topology.world).numbers([0])  # a rank that left early would count as failed
    log.info("Wrote %d sample(s) to %s", len(written), folder)
    return written


def _save(
    batch: list[Item], latents: np.ndarray, config: SampleConfig, request: Request, video: VideoEncoder
) -> list[Path]:
    """Latents reach the disk before decoding starts, and stay there if it fails."""
    shared = config.model_dump(mode="json", exclude={"sampling": {"captions", "prompt_path"}})
    stems = []
    for item, latent in zip(batch, latents, strict=True):
        described = {"format_version": FORMAT_VERSION, "prompt": item.prompt, "repeat": item.repeat}
        stems.append(
            _reserve_stem(Path(config.sampling.output_path), item, {**described, **request._asdict(), "config": shared})
        )
        specs, metadata = {"latents": (latent.shape, latent.dtype)}, {"format_version": str(FORMAT_VERSION)}
        write_tensors(stems[-1].with_suffix(".safetensors"), specs, {"latents": latent}.__getitem__, metadata)
    written = []
    for stem, latent in zip(stems, latents, strict=True):
        pixels = to_pixels(video.codec.decode(latent[None], request.frames)[0])
        written.append(_write_video(stem, pixels, config.sampling.save_format, request.fps))
        stem.with_suffix(".safetensors").unlink()
    return written
