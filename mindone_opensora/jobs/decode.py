"""infer_vae_decode.py: stored latents to videos."""

import logging
from itertools import count
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json
from mindone_opensora.base.tensorfile import TensorFile
from mindone_opensora.config.tools import DecodeConfig
from mindone_opensora.data.stored_prompts import files_in
from mindone_opensora.jobs.sample_files import LATENT_FOLDER, reserve_stem, write_video
from mindone_opensora.jobs.shares import all_ranks, own_share
from mindone_opensora.media.write import to_pixels
from mindone_opensora.models.vae.opensora import FRAME_LATENT_SCALE
from mindone_opensora.recipes.either_vae import EitherVae

log = logging.getLogger(__name__)


def _read_latents(path: Path, channels: int) -> np.ndarray:
    """[1, C, T, h, w]. The .safetensors form is what sampling leaves behind if decoding fails."""
    try:
        # Mapped, so that a header which overstates the size allocates nothing.
        latents = np.lib.format.open_memmap(path, "r") if path.suffix == ".npy" else TensorFile(path).read("latents")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} holds no latents ({error}).", "Move it out of latent_folder.") from error
    latents = latents[None] if latents.ndim == 4 else latents
    if latents.ndim != 5 or latents.shape[:2] != (1, channels) or not latents.size or latents.dtype.kind != "f":
        raise UserError(
            f"{path} holds {latents.dtype} of shape {latents.shape}, not floats of shape (1, {channels}, T, h, w).",
            "Give the latents that save_latent wrote.",
        )
    return np.array(latents, np.float32)


def _sampled_frames(path: Path) -> int | None:
    settings = (path.parent.parent if path.parent.name == LATENT_FOLDER else path.parent) / f"{path.stem}.json"
    frames = read_json(settings).get("frames") if settings.is_file() else None
    return frames if isinstance(frames, int) and frames > 0 else None


def _decode(path: Path, vae: EitherVae, frames: int | None) -> np.ndarray:
    frames = frames or _sampled_frames(path)
    latents = _read_latents(
        path, vae.architecture.vae_temporal.embed_dim if vae.is_temporal else vae.spatial.latent_channels
    )
    held = latents.shape[2]
    length_of = vae.architecture.latent_frames if vae.is_temporal else int
    if frames is None:
        frames = next(n for n in count(held) if length_of(n) >= held)
        log.info("%s has no settings beside it, so it is decoded to %d frames; num_frames changes that.", path, frames)
    if length_of(frames) != held:
        raise UserError(
            f"{path} holds {held} latent frames; for {frames} frames, {vae.source} needs {length_of(frames)}.",
            "Set vae_checkpoint to the VAE that the model was trained with, or correct num_frames.",
        )
    if vae.is_temporal:
        return vae.codec.decode(latents, frames)
    return vae.frames.decode_frames(latents / np.float32(FRAME_LATENT_SCALE))


def decode(config: DecodeConfig) -> None:
    settings = config.decoding
    folders = [Path(folder).expanduser() for folder in settings.latent_folder]
    paths = [path for folder in folders for path in files_in(folder, "latent_folder", (".npy", ".safetensors"))]
    with all_ranks(config) as world:
        vae = EitherVae(config.vae, config.runtime.enable_flash_attention)
        for path in own_share(paths, world, "video"):
            pixels = to_pixels(_decode(path, vae, settings.num_frames)[0])
            record = {"latents": str(path), "frames": len(pixels), "config": config.model_dump(mode="json")}
            stem = reserve_stem(Path(settings.output_path), path.stem, record)
            write_video(stem, pixels, settings.save_format, settings.fps)
    log.info("Wrote %d video(s) to %s", len(paths), settings.output_path)
