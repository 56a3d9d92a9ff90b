"""inference_vae.py: sends clips through a VAE, and scores what comes back."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.tools import ReconstructConfig, ReconstructionConfig
from mindone_opensora.data.dataset import Dataset, load_dataset
from mindone_opensora.data.stored_prompts import prompt_stem
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.jobs.sample_files import reserve_stem, write_video
from mindone_opensora.jobs.shares import all_ranks, own_share
from mindone_opensora.media import scores
from mindone_opensora.media.source import BadClip
from mindone_opensora.media.write import to_pixels
from mindone_opensora.models.vae.codec import draw_latents
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.recipes.either_vae import EitherVae

log = logging.getLogger(__name__)


def _round_trip(pixels: np.ndarray, vae: EitherVae, temporal: bool) -> np.ndarray:
    """Through the posteriors' means, so that a score can be repeated."""
    if temporal:
        return to_pixels(vae.codec.decode(vae.codec.encode(pixels[None]), len(pixels))[0])
    return to_pixels(vae.frames.decode_frames(draw_latents(vae.frames.frame_moments(pixels[None]), None))[0])


def _score(dataset: Dataset, clip: int, vae: EitherVae, settings: ReconstructionConfig) -> dict[str, Any]:
    frames = min(settings.num_frames, int(dataset.sizes[clip, 0]))
    window = read_window(
        dataset.path(clip), View((frames, *settings.image_size), 0, settings.frame_stride, "center", "av")
    )
    restored = _round_trip(window.values, vae, settings.use_temporal_vae)
    pixels = window.values[:, : restored.shape[1], : restored.shape[2]]  # the decoder gives multiples of its factor
    name = dataset.name(clip)
    result = {
        "path": name,
        "frames": frames,
        "psnr": scores.psnr(pixels, restored),
        "ssim": scores.ssim(pixels, restored),
    }
    if settings.save_vis:
        stem = reserve_stem(Path(settings.output_path), prompt_stem(clip, Path(name).stem), result)
        write_video(stem, np.concatenate([pixels, restored], axis=2), None, window.fps)
    return result


def reconstruct(config: ReconstructConfig) -> None:
    settings, own = config.reconstruction, []
    with all_ranks(config) as world:
        dataset = load_dataset(config.table.as_data(), need_captions=False)
        vae = EitherVae(config.vae, config.runtime.enable_flash_attention)
        if settings.use_temporal_vae and not vae.is_temporal:
            raise UserError(f"{vae.source} is a per-frame VAE.", "Pass --use_temporal_vae False.")
        vae.check_size(*settings.image_size, least=scores.SSIM_WINDOW)
        for clip in own_share(range(len(dataset)), world, "clip"):
            try:
                own.append((clip, _score(dataset, clip, vae, settings)))
            except BadClip as error:
                log.warning("Leaving out a clip. %s", error.message)
    gathered = sorted(pair for text in Exchange(world).texts(json.dumps(own)) for pair in json.loads(text))
    clips = [result for _, result in gathered]
    if not clips:
        raise UserError(f"No clip of {config.table.csv_path} could be read.", "`mindone-opensora scan` says why.")
    means = {name: float(np.mean([clip[name] for clip in clips])) for name in ("psnr", "ssim")}
    if world.rank == 0:
        stem = reserve_stem(Path(settings.output_path), "scores", {**means, "vae": vae.source, "clips": clips})
        print(f"Mean PSNR {means['psnr']:.2f} dB, mean SSIM {means['ssim']:.4f}, of {len(clips)} clip(s): {stem}.json")
