"""`reconstruct`: sends clips through a VAE, and scores what comes back."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.shares import all_ranks, own_share
from mindone_opensora.config.tools import ReconstructConfig, ReconstructionConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.old_caches import prompt_stem
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.encoders.lpips import Perceptual, check_side, clip_scores
from mindone_opensora.media.source import BadClip
from mindone_opensora.modeling.autoencoder import RoundTrip, open_vae
from mindone_opensora.modeling.loading import say_which_weights
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.sampling.files import reserve_stem, write_video

log = logging.getLogger(__name__)

_SHOWN = {"psnr": "PSNR {:.2f} dB", "ssim": "SSIM {:.4f}", "lpips": "LPIPS {:.4f}"}


def _score(
    dataset: Dataset, clip: int, restore: RoundTrip, perceptual: Perceptual | None, settings: ReconstructionConfig
) -> dict[str, Any]:
    frames = min(settings.num_frames, int(dataset.sizes[clip, 0]))
    view = View((frames, *settings.image_size), start=0, stride=settings.frame_stride, transform="center", backend="av")
    window = read_window(dataset.file(clip), view)
    restored = restore(window.values)
    pixels = window.values[:, : restored.shape[1], : restored.shape[2]]  # the decoder gives multiples of its factor
    name = dataset.name(clip)
    result = {"path": name, "frames": frames, **clip_scores(pixels, restored, perceptual)}
    if settings.save_vis:
        stem = reserve_stem(Path(settings.output_path), prompt_stem(clip, dataset.path(clip).stem), result)
        write_video(stem, np.concatenate([pixels, restored], axis=2), None, window.fps)
    return result


def reconstruct(config: ReconstructConfig) -> None:
    settings, own = config.reconstruction, []
    with all_ranks(config) as world:
        dataset = load_dataset(config.table.as_data(), need_captions=False)
        vae = open_vae(config.vae, config.runtime.enable_flash_attention, ema=settings.use_ema)
        if not vae.is_random:
            say_which_weights(vae.weights)
        restore = vae.round_trip(settings, config.tiling)
        perceptual = Perceptual(config.lpips, config.vae.vae_dtype) if settings.eval_lpips else None
        check_side(settings.image_size, vae.downscale, by_ssim=True, by_lpips=settings.eval_lpips)
        if perceptual:
            perceptual.check()
        for clip in own_share(range(len(dataset)), world, "clip"):
            try:
                own.append((clip, _score(dataset, clip, restore, perceptual, settings)))
            except BadClip as error:
                log.warning("Leaving out a clip. %s", error.message)
    gathered = sorted(pair for pairs in Exchange(world).gather(own) for pair in pairs)
    clips = [result for _, result in gathered]
    if not clips:
        raise UserError(f"No clip of {config.table.csv_path} could be read.", "`mindone-opensora scan` says why.")
    means = {name: float(np.mean([clip[name] for clip in clips])) for name in _SHOWN if name in clips[0]}
    if world.rank == 0:
        stem = reserve_stem(Path(settings.output_path), "scores", {**means, "vae": vae.source, "clips": clips})
        shown = ", mean ".join(_SHOWN[name].format(value) for name, value in means.items())
        print(f"Mean {shown}, of {len(clips)} clip(s): {stem}.json")
