"""Step reuse beside simply taking fewer steps, on the demo's model: python tools/bench_reuse.py outputs/demo

It calibrates on other seeds than it scores. PSNR is against the full run, over all videos; times are those of
denoising alone, and the best of three rounds in which the methods alternate.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.commands.calibrate import calibrate
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.demo.clips import FPS, FRAMES, PROMPTS, judge
from mindone_opensora.demo.demo import GUIDANCE
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import open_generator

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="The demo's output folder.")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--speedup", type=float, default=2.5, help="Asked of `calibrate`.")
    parser.add_argument("--batch_size", type=int, default=64)
    arguments = parser.parse_args()
    shared = {
        "ckpt_path": str(arguments.demo / "model"),
        "captions": list(PROMPTS),
        "fps": FPS,
        "guidance_scale": GUIDANCE,
    }
    shared |= {"sampling_steps": arguments.steps, "vae_micro_batch_size": FRAMES, "use_vae_decode": False}
    scored = Layer("bench", shared | {"seed": 2, "num_samples": 4, "batch_size": arguments.batch_size})
    with tempfile.TemporaryDirectory() as folder:
        fitting = shared | {"seed": 1, "batch_size": 16, "speedup": arguments.speedup, "output_path": folder}
        files = calibrate(resolve(CalibrateConfig, [Layer("bench", fitting)]))
        methods = {"all steps": [scored]} | {path.stem: [*read_layers(path), scored] for path in files}
    for steps in sorted({int(arguments.steps / arguments.speedup), arguments.steps // 2}):
        methods[f"{steps} steps"] = [scored, Layer("bench", {"sampling_steps": steps})]
    configs = {name: resolve(SampleConfig, layers) for name, layers in methods.items()}
    device.start(configs["all steps"].runtime)
    generator = open_generator(configs["all steps"])
    runs = {name: Generation(generator, config) for name, config in configs.items()}
    embeddings = runs["all steps"].embed(runs["all steps"].requests)

    seconds, results = {name: [] for name in runs}, {}
    for _ in range(1 + ROUNDS):  # the first compiles
        for name, run in runs.items():
            started, results[name] = time.perf_counter(), []
            for batch in run.batches(run.requests):
                list(run.videos(batch, embeddings, results[name].extend))
            seconds[name].append(time.perf_counter() - started)

    print("| Method | Steps computed | Seconds | Speed-up | PSNR, dB | Prompt accuracy |\n|---|---|---|---|---|---|")
    full = None
    for name, run in runs.items():
        videos = np.stack([run.decode(latent) for clips in results[name] for latent in clips.latents])
        full = videos if full is None else full
        error = np.mean(np.square(videos - full.astype(np.float64)))
        psnr = f"{10 * np.log10(255**2 / error):.1f}" if error else ""
        accuracy = np.mean(
            [judge(video) == PROMPTS[request.prompt] for video, request in zip(videos, run.requests, strict=True)]
        )
        computed, best = np.concatenate([clips.computed for clips in results[name]]).mean(), min(seconds[name][1:])
        speedup = min(seconds["all steps"][1:]) / best
        print(f"| {name} | {computed:.1f} | {best:.2f} | {speedup:.2f} | {psnr} | {accuracy:.2f} |")
    print("computed_steps:", configs["computed_steps"].reuse.computed_steps)


if __name__ == "__main__":
    main()
