"""`demo`: the whole journey on drawn clips, through the jobs that train the full-size models."""

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, write_json
from mindone_opensora.base.rng import generator
from mindone_opensora.commands import cache, sample, train
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.encoders import VaeConfig
from mindone_opensora.config.load import Config, Layer, read_layers, resolve, resolve_training
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import RuntimeConfig, TrainConfig
from mindone_opensora.demo.clips import (
    ALL_PROMPTS,
    FPS,
    FRAMES,
    PROMPTS,
    captioned_clips,
    judge,
    stills,
    write_dataset,
)
from mindone_opensora.media.video import read_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import Autoencoder, draw_latents, open_vae
from mindone_opensora.training import metrics
from mindone_opensora.weights.export import write_folder

log = logging.getLogger(__name__)

STILLS_PER_PROMPT, CLIPS_PER_PROMPT, SAMPLES_PER_PROMPT = 50, 16, 4
GUIDANCE = 1.5  # more overshoots the small VAE's colours


def _config(schema: type[Config], *settings: dict[str, Any]) -> Config:
    return resolve(schema, [Layer("The demo", layer) for layer in settings])


def stage(name: str, *settings: dict[str, Any]) -> TrainConfig:
    """Return the shipped config of one stage, with these settings on top."""
    layers = [*read_layers(f"demo/{name}"), *(Layer("The demo", layer) for layer in settings)]
    return resolve_training(layers)


def _train(config: TrainConfig) -> list[float]:
    if train.train(config):
        raise KeyboardInterrupt
    return [entry["loss"] for entry in metrics.read_metrics(Path(str(config.run.output_path), metrics.FILE))]


def _export_vae(run: Path, folder: Path, rng: np.random.Generator) -> float:
    """Give the trained VAE the shift and scale that make its latents standard. Return its PSNR on fresh clips."""
    vae = open_vae(VaeConfig(vae_checkpoint=str(run), vae_micro_batch_size=64), None)
    assert isinstance(vae, Autoencoder)
    pixels = np.stack([clip for clip, _ in captioned_clips(PROMPTS, 1, rng)])
    latents = draw_latents(vae.moments(pixels), None)
    restored = np.stack([vae.decode(latent, FRAMES) for latent in vae.space.normalise(latents)])
    measured = {"shift": latents.mean((0, 2, 3, 4)), "scale": latents.std((0, 2, 3, 4))}
    config = loading.describe_architecture(vae.architecture) | {name: measured[name].tolist() for name in measured}
    stored = vae.weights

    def read(name: str) -> np.ndarray:
        return measured[name].reshape(stored.shapes[name]) if name in measured else stored.read(name)

    write_folder(dataclasses.replace(stored, read=read), config, folder)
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


def _save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=100)


def _plot_losses(path: Path, losses: Mapping[str, Sequence[float]]) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(losses)), losses.items(), strict=True):
        axes.semilogy(np.arange(1, len(values) + 1), values, linewidth=0.7)
        axes.set(title=title, xlabel="step", ylabel="loss")
    _save(figure, path)


def _draw_sheet(output: Path, samples: list[dict[str, Any]]) -> None:
    """Show one sample of each prompt as a strip of frames: a wrong one, under a red title, if there is any."""
    figure = Figure(figsize=(10, 0.42 * len(PROMPTS)), layout="constrained")
    for axes, prompt in zip(figure.subplots(len(PROMPTS) // 2, 2).T.flat, PROMPTS, strict=True):
        own = [entry for entry in samples if entry["prompt"] == prompt]
        wrong = [entry for entry in own if not entry["correct"]]
        pixels = read_clip(output / (wrong or own)[0]["file"])
        spaced = np.pad(pixels, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(spaced)), interpolation="nearest")
        title = f"{prompt}: WRONG ({len(wrong)} of {len(own)})" if wrong else prompt
        axes.set_title(title, fontsize=9, loc="left", pad=2, color="crimson" if wrong else "black")
        axes.set_axis_off()
    _save(figure, output / "contact_sheet.png")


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
        "held-out": captioned_clips(PROMPTS, 1, generator(seed, "held-out")),
    }
    images, every_colour, four_colours, held_out = (
        {**runtime, "seed": seed, "csv_path": str(write_dataset(output / "clips" / name, clips))}
        for name, clips in footage.items()
    )
    frame_run, temporal_run, vae, model = (
        str(output / name) for name in ("vae-frames", "vae-temporal", "vae", "model")
    )

    log.info("2/5 Training the per-frame VAE")
    losses = {"Per-frame VAE": _train(stage("frame-vae", images, {"output_path": frame_run}))}
    log.info("3/5 Training the causal temporal VAE")
    paths = {"pretrained_model_path": frame_run, "output_path": temporal_run}
    losses["Temporal VAE"] = _train(stage("temporal-vae", every_colour, paths))
    psnr = _export_vae(Path(temporal_run), Path(vae), rng)

    log.info("4/5 Training the denoiser on the VAE's latents (the VAE reaches %.1f dB)", psnr)
    paths = {"vae_checkpoint": vae, "cache_folder": str(output / "cache"), "output_path": model}
    denoiser = stage("denoiser", four_colours, paths, {"val_csv_path": held_out["csv_path"]})
    assert isinstance(denoiser, DiffusionConfig)
    cache.cache(denoiser)
    losses["Denoiser"] = _train(denoiser)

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

    _draw_sheet(output, samples)
    _plot_losses(output / "loss.png", losses)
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
