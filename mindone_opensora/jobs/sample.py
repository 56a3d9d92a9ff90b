"""`sample`: prompts to videos."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.backend import device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.config.families import SampleConfig
from mindone_opensora.config.features import missing_feature, refuse_missing_features
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.data import aspect, prompts
from mindone_opensora.data.stored_prompts import files_in, prompt_stem, read_stored_prompt
from mindone_opensora.jobs.sample_files import FORMAT_VERSION, LATENT_FOLDER, reserve_stem, write_video
from mindone_opensora.media.write import to_pixels
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.lifeline import failure_ends_the_job
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.encoders import FrozenEncoder, TextEncoder, VideoEncoder
from mindone_opensora.recipes.generator import LatentSampler, Request, noise_source, token_bounds
from mindone_opensora.recipes.protocol import BatchShape
from mindone_opensora.weights import run
from mindone_opensora.weights.formats import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_REFERENCES_IN_PROMPT = re.compile(r'\{\s*"(reference_path|mask_strategy)"')


class Item(NamedTuple):
    number: int
    prompt: str
    repeat: int
    stored: Path | None  # its embedding


def _items(config: SampleConfig) -> list[Item]:
    settings = config.sampling
    given = [name for name in ("captions", "prompt_path", "text_embed_folder") if getattr(settings, name)]
    if len(given) > 1:
        raise UserError(f"Both {given[0]} and {given[1]} are set.", "Keep one of them.")
    if not given:
        raise UserError("There is no prompt.", 'Pass --captions "..." or --prompt_path FILE.')
    sources: list[tuple[str, Path | None]]
    if settings.text_embed_folder:
        if (settings.aes, settings.flow, settings.camera_motion) != (None, None, None):
            raise UserError(
                "Nothing can be appended to a stored embedding.", "Set aes, flow and camera_motion to None."
            )
        paths = files_in(Path(settings.text_embed_folder).expanduser(), "text_embed_folder", (".npz",))
        sources = [(read_stored_prompt(path)[0], path) for path in paths]
    else:
        texts = prompts.read_prompts(Path(settings.prompt_path)) if settings.prompt_path else settings.captions
        if any(map(_REFERENCES_IN_PROMPT.search, texts)):
            raise missing_feature("generation from images or videos", "Remove the JSON after the prompt.")
        sources = [(prompts.split_segments(text)[0][1], None) for text in texts]
    triples = [(text, repeat, path) for text, path in sources for repeat in range(settings.num_samples)]
    return [Item(number, *triple) for number, triple in enumerate(triples)]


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
    if video.image_size and "aspect_ratio" in video.model_fields_set:
        log.warning("aspect_ratio has no effect: it belongs to resolution, and image_size is set.")
    height, width = video.image_size or aspect.image_size(video.resolution or "240p", video.aspect_ratio)
    frames = aspect.frame_count(video.num_frames or 51)
    log.info("Making %d frame(s) of %dx%d", frames, height, width)
    timing = (video.fps, settings.sampling_steps, settings.guidance_scale, settings.use_timestep_transform)
    return Request(frames, height, width, *timing)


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


def _check_encoder(encoder: FrozenEncoder, option: str, width: int, wanted: int) -> None:
    if width != wanted:
        raise UserError(
            f"The {encoder.title} {encoder.source} gives {width} channels, and the model takes {wanted}.",
            f"Set --{option} to the one that it was trained with.",
        )
    encoder.check()


def _stored_embedding(path: Path, model: Any) -> np.ndarray:
    rows = read_stored_prompt(path)[1]
    if rows.shape[1] != model.caption_channels or len(rows) > model.model_max_length:
        raise UserError(
            f"{path} is {len(rows)} tokens of width {rows.shape[1]}; the model takes at most {model.model_max_length} "
            f"of width {model.caption_channels}.",
            "Embed the prompts again, with the model's T5 and model_max_length.",
        )
    return rows


def _embeddings(config: SampleConfig, items: list[Item], model: Any) -> dict[int, np.ndarray]:
    """By the items' numbers. T5 is gone again before the denoiser loads."""
    settings = config.sampling
    if settings.text_embed_folder:
        return {item.number: _stored_embedding(item.stored, model) for item in items if item.stored}
    text = TextEncoder(config.text, model.model_max_length)
    _check_encoder(text, "t5_model_name_or_path", text.architecture.d_model, model.caption_channels)
    suffixes = (settings.aes, settings.flow, settings.camera_motion)
    by_prompt = {
        prompt: text.embed([prompts.add_suffixes(prompt, *suffixes)])[0]
        for prompt in dict.fromkeys(item.prompt for item in items)
    }
    text.release()
    return {item.number: by_prompt[item.prompt] for item in items}


@failure_ends_the_job()
def sample(config: SampleConfig) -> list[Path]:
    """Return the files that this rank wrote, in the order of the prompts."""
    refuse_missing_features(config)
    items = _items(config)
    device.start(config.runtime)
    topology = join(config.parallel)
    weights = open_weights(config.sampling.ckpt_path, ema=config.sampling.use_ema)
    model = loading.architecture_of(weights, "STDiT3")
    loading.say_which_weights(weights)
    config = _with_run_defaults(config, weights)
    settings, request = config.sampling, _request(config)
    video = VideoEncoder(config.vae, config.runtime.enable_flash_attention)
    _check_encoder(video, "vae_checkpoint", video.architecture.vae_temporal.embed_dim, model.in_channels)
    folder = Path(settings.output_path)
    folder.mkdir(parents=True, exist_ok=True)

    items = items[topology.replica :: topology.replicas]
    embeddings = _embeddings(config, items, model)
    sampler = build_sampler(config, weights, model, video, request, topology.sequence)
    batches = [items[start : start + settings.batch_size] for start in range(0, len(items), settings.batch_size)]
    written, group = [], Exchange(topology.sequence)
    with tqdm(total=len(batches) * request.steps, unit="step", disable=not topology.leads, mininterval=1) as bar:
        for batch in batches:
            sources = [noise_source(settings.seed, item.prompt, item.repeat) for item in batch]
            latents = sampler(request, [embeddings[item.number] for item in batch], sources, bar.update)
            if not np.isfinite(latents).all():
                raise UserError("Denoising gave values that are not finite.", "Check the weights, or use bf16 or fp32.")
            if topology.sequence.rank == 0:
                written += _save(batch, latents, config, request, video, group)
            elif settings.use_vae_decode:
                for latent in latents:
                    video.decode(latent, request.frames, group)
    total = Exchange(topology.world).numbers([len(written)]).sum()  # also keeps every rank until all are done
    log.info("Wrote %d sample(s) to %s", total, folder)
    return written


def _save(
    batch: list[Item], latents: np.ndarray, config: SampleConfig, request: Request, video: VideoEncoder, group: Exchange
) -> list[Path]:
    """Latents reach the disk before decoding starts, and stay there if it fails."""
    settings, folder = config.sampling, Path(config.sampling.output_path)
    shared = config.model_dump(mode="json", exclude={"sampling": {"captions", "prompt_path"}})
    keeps_latents = settings.save_latent or not settings.use_vae_decode
    stems, stored = [], []
    for item, latent in zip(batch, latents, strict=True):
        described = {"prompt": item.prompt, "repeat": item.repeat, **request._asdict(), "config": shared}
        stems.append(reserve_stem(folder, prompt_stem(item.number, item.prompt), described))
        if keeps_latents:
            stored.append(folder / LATENT_FOLDER / f"{stems[-1].name}.npy")
            with atomic_path(stored[-1]) as temporary:
                np.save(temporary, latent[None])
        else:
            stored.append(stems[-1].with_suffix(".safetensors"))
            specs, metadata = {"latents": (latent.shape, latent.dtype)}, {"format_version": str(FORMAT_VERSION)}
            write_tensors(stored[-1], specs, {"latents": latent}.__getitem__, metadata)
    if not settings.use_vae_decode:
        return stored
    written = []
    for stem, latent, path in zip(stems, latents, stored, strict=True):
        pixels = to_pixels(video.decode(latent, request.frames, group))
        written.append(write_video(stem, pixels, settings.save_format, config.video.save_fps or request.fps))
        if not keeps_latents:
            path.unlink()
    return written
