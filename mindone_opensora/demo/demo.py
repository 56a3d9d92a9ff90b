"""`demo`: the whole journey on drawn clips, through the jobs that train the full-size models."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.base.rng import generator
from mindone_opensora.commands import cache, sample, train
from mindone_opensora.config.load import Config, Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.demo import pictures
from mindone_opensora.demo.clips import (
    ALL_PROMPTS,
    FPS,
    FRAMES,
    PROMPTS,
    SIDE,
    captioned_clips,
    judge,
    stills,
    write_dataset,
)
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.families.opensora.options import AutoencoderConfig, OpenSoraConfig, VaeConfig
from mindone_opensora.media.video import read_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import VideoEncoder
from mindone_opensora.training import metrics
from mindone_opensora.weights.export import write_folder

log = logging.getLogger(__name__)

STILLS_PER_PROMPT, CLIPS_PER_PROMPT, SAMPLES_PER_PROMPT = 50, 16, 4
GUIDANCE = 1.5  # more overshoots the small VAE's colours
_EVERY_STAGE = {
    "image_size": (SIDE, SIDE),
    "num_frames": FRAMES,
    "drop_remainder": True,
    "num_parallel_workers": 1,
    "scheduler": "cosine_decay",
    "warmup_steps": 20,
    "betas": (0.9, 0.95),
    "use_ema": False,
    "ckpt_save_steps": None,
    "compile_cache": False,
}
_FRAME_VAE = {
    "family": "opensora-vae",
    "loss_type": "l2",
    "preset": "tiny",
    "vae_2d": {"block_out_channels": (8, 16, 32, 32), "norm_num_groups": 2},
    "pixel_loss_weight": 0,
    "kl_loss_weight": 0,
    "frame_loss_weight": 1,
    "num_frames": 1,
    "batch_size": 8,
    "start_learning_rate": 3e-3,
    "train_steps": 900,
}
_TEMPORAL_VAE = {
    "family": "opensora-vae",
    "loss_type": "l2",
    "freeze_vae_2d": True,
    "pixel_loss_weight": 0,
    "feature_loss_weight": 1,
    "kl_loss_weight": 1e-6,
    "mixed_image_ratio": 0.2,  # so that an image encodes like a clip's first frame
    "batch_size": 4,
    "start_learning_rate": 4e-3,
    "train_steps": 700,
}
_DENOISER = {
    "preset": "tiny",
    "model_max_length": 8,
    "t5_model_name_or_path": "random:tiny",
    "use_timestep_transform": False,
    "mask_ratios": {"image_head": 0.05},
    "num_heads": 8,
    "batch_size": 16,
    "logit_loc": 1.3,  # colour and direction are decided at high noise
    "start_learning_rate": 4e-3,
    "train_steps": 4000,
}


def _config(schema: type[Config], *settings: dict[str, Any]) -> Config:
    return resolve(schema, [Layer("The demo", layer) for layer in settings])


def _train(config: AutoencoderConfig | OpenSoraConfig) -> list[float]:
    if train.train(config):
        raise KeyboardInterrupt
    return [entry["loss"] for entry in metrics.read_metrics(Path(str(config.run.output_path), metrics.FILE))]


def _export_vae(run: Path, folder: Path, rng: np.random.Generator) -> float:
    """Give the trained VAE the shift and scale that make its latents standard. Return its PSNR on fresh clips."""
    video = VideoEncoder(VaeConfig(vae_checkpoint=str(run), vae_micro_batch_size=64))
    pixels = np.stack([clip for clip, _ in captioned_clips(PROMPTS, 1, rng)])
    latents = draw_latents(video.moments(pixels), None)
    restored = np.stack([video.decode(latent, FRAMES) for latent in video.space.normalise(latents)])
    measured = {"shift": latents.mean((0, 2, 3, 4)), "scale": latents.std((0, 2, 3, 4))}
    architecture = dataclasses.replace(video.architecture, **{k: tuple(v.tolist()) for k, v in measured.items()})
    stored = video.weights

    def read(name: str) -> np.ndarray:
        return measured[name].reshape(stored.shapes[name]) if name in measured else stored.read(name)

    write_folder(dataclasses.replace(stored, read=read), loading.describe_architecture(architecture), folder)
    return float(10 * np.log10(255**2 / np.mean((restored - pixels.astype(np.float64)) ** 2)))


def _fresh_folder(output: Path) -> Path:
    """A second demo goes beside the first, and replaces nothing."""
    if output.is_file():
        raise UserError(f"{output} is a file.", "Choose a folder for --output_path.")
    folder, number = output, 1
    while (folder / "clips").exists():
        number += 1
        folder = output / f"run-{number}"
    return folder


def run_demo(output: Path, seed: int, device_target: str = "CPU") -> dict[str, Any]:
    if seed < 0:
        raise UserError(f"The seed is {seed}.", "Use 0 or more.")
    runtime = {"device_target": device_target}
    device.start(_config(RuntimeConfig, runtime))  # before anything is written
    started, output, rng = time.monotonic(), _fresh_folder(output).resolve(), generator(seed, "demo")
    log.info("1/5 Drawing images and clips into %s", output / "clips")
    footage = {
        "stills": stills(ALL_PROMPTS, STILLS_PER_PROMPT, rng),
        "vae": captioned_clips(ALL_PROMPTS, CLIPS_PER_PROMPT, rng),
        "model": captioned_clips(PROMPTS, CLIPS_PER_PROMPT, rng),
    }
    images, every_colour, four_colours = (
        {**_EVERY_STAGE, **runtime, "seed": seed, "csv_path": str(write_dataset(output / "clips" / name, clips))}
        for name, clips in footage.items()
    )
    frame_run, temporal_run, vae, model = (
        str(output / name) for name in ("vae-frames", "vae-temporal", "vae", "model")
    )

    log.info("2/5 Training the per-frame VAE")
    losses = {"Per-frame VAE": _train(_config(AutoencoderConfig, images, _FRAME_VAE, {"output_path": frame_run}))}
    log.info("3/5 Training the causal temporal VAE")
    paths = {"pretrained_model_path": frame_run, "output_path": temporal_run}
    losses["Temporal VAE"] = _train(_config(AutoencoderConfig, every_colour, _TEMPORAL_VAE, paths))
    psnr = _export_vae(Path(temporal_run), Path(vae), rng)

    log.info("4/5 Training STDiT3 on the VAE's latents (the VAE reaches %.1f dB)", psnr)
    paths = {"vae_checkpoint": vae, "cache_folder": str(output / "cache"), "output_path": model}
    denoiser = _config(OpenSoraConfig, four_colours, _DENOISER, paths, {"vae_micro_batch_size": FRAMES})
    cache.cache(denoiser)
    losses["STDiT3"] = _train(denoiser)

    log.info("5/5 Sampling every prompt")
    request = {"captions": list(PROMPTS), "num_samples": SAMPLES_PER_PROMPT, "batch_size": 16, "seed": seed, "fps": FPS}
    paths = {"ckpt_path": model, "output_path": str(output / "samples")}
    files = sample.sample(
        _config(SampleConfig, runtime, request, paths, {"guidance_scale": GUIDANCE, "vae_micro_batch_size": FRAMES})
    )
    samples = []
    for path, prompt in zip(files, np.repeat(list(PROMPTS), SAMPLES_PER_PROMPT).tolist(), strict=True):
        seen = judge(read_clip(path))
        samples.append(
            {"file": f"samples/{path.name}", "prompt": prompt, "seen": seen, "correct": seen == PROMPTS[prompt]}
        )

    firsts = {entry["prompt"]: read_clip(output / entry["file"]) for entry in samples[::SAMPLES_PER_PROMPT]}
    pictures.contact_sheet(output / "contact_sheet.png", firsts)
    pictures.loss_plot(output / "loss.png", losses)
    report = {
        "format_version": 1,
        "prompt_accuracy": float(np.mean([entry["correct"] for entry in samples])),
        "num_samples": len(samples),
        "vae_psnr_db": round(psnr, 2),
        "seconds": round(time.monotonic() - started),
        **device.label(),
        "samples": samples,
    }
    write_json(output / "report.json", report)
    print(f"prompt_accuracy {report['prompt_accuracy']:.2f} over {len(samples)} samples, in {report['seconds']} s.")
    print(f"See {output / 'contact_sheet.png'}, loss.png, report.json and samples/.")
    return report
