"""`decode`: stored latents to videos."""

import logging
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.shares import all_ranks, own_share
from mindone_opensora.config.tools import DecodeConfig
from mindone_opensora.data.old_caches import files_in
from mindone_opensora.modeling.autoencoder import Autoencoder, open_vae
from mindone_opensora.reports.gallery import write_gallery
from mindone_opensora.sampling.files import LATENT_FOLDER, read_latents, read_settings, reserve_stem, write_video
from mindone_opensora.sampling.generation import join_clips

log = logging.getLogger(__name__)


def _read_latents(path: Path, channels: int, loops: int) -> np.ndarray:
    """Return [clips, C, T, h, w]. The .safetensors form is what sampling leaves behind if decoding fails."""
    latents = read_latents(path)
    latents = latents[None] if latents.ndim == 4 else latents
    fits = latents.size and latents.dtype.kind == "f" and latents.ndim and len(latents) <= loops
    if latents.ndim != 5 or latents.shape[1] != channels or not fits:
        raise UserError(
            f"{path} holds {latents.dtype} of shape {latents.shape}, not floats of shape (1, {channels}, T, h, w).",
            "Give the latents that save_latent wrote.",
        )
    return np.array(latents, np.float32)


def _decode(path: Path, vae: Autoencoder, sampled: dict[str, Any], config: DecodeConfig) -> np.ndarray:
    frames, length_of = config.decoding.num_frames or sampled.get("frames"), vae.space.latent_frames
    latents = _read_latents(path, vae.space.channels, sampled.get("loops", 1))
    held = latents.shape[2]
    if frames is None:
        frames = next(n for n in count(held) if length_of(n) >= held)
        log.info("%s has no settings beside it, so it is decoded to %d frames; num_frames changes that.", path, frames)
    if length_of(frames) != held:
        raise UserError(
            f"{path} holds {held} latent frames; for {frames} frames, {vae.source} needs {length_of(frames)}.",
            "Set vae_checkpoint to the VAE that the model was trained with, or correct num_frames.",
        )
    clips = [vae.decode(latent, frames, tile_size=config.vae.vae_tile_size) for latent in latents]
    return join_clips(clips, sampled.get("overlap", 0))


def decode(config: DecodeConfig) -> None:
    """A sample's settings name its VAE and its frame rate. What the user has set wins."""
    settings, output = config.decoding, Path(config.decoding.output_path)
    folders = [Path(folder).expanduser() for folder in settings.latent_folder]
    paths = [path for folder in folders for path in files_in(folder, "latent_folder", (".npy", ".safetensors"))]
    given = config.vae.model_dump(exclude_unset=True) | settings.model_dump(exclude_unset=True)

    @lru_cache(1)
    def open_decoder(source: str, kind: str | None) -> Autoencoder:
        chosen = config.vae.model_copy(update={"vae_checkpoint": source})
        vae = open_vae(chosen, config.runtime.enable_flash_attention, kind)
        if not isinstance(vae, Autoencoder):
            raise UserError(f"No denoiser uses the latents of {source}.", "Set vae_checkpoint to the model's VAE.")
        return vae

    with all_ranks(config) as world:
        for path in own_share(paths, world, "video"):
            home = path.parent.parent if path.parent.name == LATENT_FOLDER else path.parent
            sampled = read_settings(home / f"{path.stem}.json")
            source = given.get("vae_checkpoint") or sampled.get("vae_checkpoint", config.vae.vae_checkpoint)
            pixels = _decode(path, open_decoder(source, sampled.get("vae_kind")), sampled, config)
            record = {"prompt": sampled.get("prompt", ""), "latents": str(path), "frames": len(pixels)}
            stem = reserve_stem(output, path.stem, record | {"config": config.model_dump(mode="json")})
            write_video(stem, pixels, settings.save_format, given.get("fps") or sampled.get("save_fps", settings.fps))
    if world.rank == 0:
        write_gallery(output)
    log.info("Wrote %d video(s) to %s", len(paths), output)
