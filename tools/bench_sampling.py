"""`fast` beside the default sampler, and beside Euler at the same cost.

python tools/train_sampling_models.py FOLDER
python tools/bench_sampling.py FOLDER/opensora-? FOLDER/wan-? --cache_folder FOLDER/converged

Each video has its PSNR against the converged solution from the same noise and guidance. A cell holds their median,
the PSNR that the worst tenth stay below, and how many videos show what their prompt says.
"""

import argparse
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend import device
from mindone_opensora.base.files import atomic_path, file_digest, value_digest
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.demo.clips import FPS, FRAMES, PROMPTS, judge
from mindone_opensora.diffusion.solvers import Schedule, Step, euler, unipc
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import LoadingGenerator, open_generator

# By the first word of a model's name. The weak guidance suits these small models; the strong is the family's default.
GUIDANCE = {"opensora": (1.5, 7.0), "wan": (2.0, 5.0)}
OPTIONS: dict[str, dict[str, Any]] = {
    "opensora": {"vae_micro_batch_size": FRAMES},
    "wan": {"negative_prompt": "a ball"},
}
CONVERGED_STEPS = 200


class Score(NamedTuple):
    median: float
    worst_tenth: float
    right: int

    def __str__(self) -> str:
        return f"{self.median:.1f}, {self.worst_tenth:.1f}, {self.right}"


def _last(steps: Iterator[Step]) -> np.ndarray:
    return deque(steps, maxlen=1)[0].latents


class Trial:
    """One batch of all prompts, with a method for each way to solve it."""

    def __init__(self, generator: LoadingGenerator, options: dict[str, Any]) -> None:
        self.run = run = Generation(generator, resolve(SampleConfig, [Layer("bench", options | {"fast": True})]))
        self.settings, self.budget = run.settings._replace(fast_steps=None), run.settings.steps_taken
        self.sampler, self.weights = run.sampler(len(run.requests)), generator.weights
        self.problem = run.problem(run.requests, run.embed(run.requests, keep_encoder=True))

    def _even_times(self, steps: int) -> np.ndarray:
        return self.problem.process.times_at(np.linspace(1, 0, steps + 1))

    def converged(self) -> np.ndarray:
        """Not by the solver of `fast`, whose own errors would then go unseen."""
        times = np.minimum(self._even_times(CONVERGED_STEPS).astype(np.float64), 999.99)
        return _last(unipc(self.problem, Schedule.through(times)))

    def default(self) -> np.ndarray:
        return _last(self.sampler.steps(self.problem, self.settings))

    def fast(self) -> np.ndarray:
        return _last(self.sampler.steps(self.problem, self.run.settings))

    def euler(self) -> np.ndarray:
        return _last(euler(self.problem, Schedule.through(self._even_times(self.budget))))

    def pixels(self, latents: np.ndarray) -> np.ndarray:
        return np.stack([self.run.decode(latent) for latent in latents])

    def right(self, videos: np.ndarray) -> int:
        return sum(judge(video) == PROMPTS[each.prompt] for video, each in zip(videos, self.run.requests, strict=True))

    def score(self, latents: np.ndarray, converged: np.ndarray) -> Score:
        videos = self.pixels(latents)
        squares = np.square(videos - converged.astype(np.float64)).reshape(len(videos), -1)
        psnr = 10 * np.log10(255**2 * squares.shape[1] / np.maximum(squares.sum(1), 1))  # finite for equal videos
        return Score(float(np.median(psnr)), float(np.quantile(psnr, 0.1)), self.right(videos))


def converged_videos(trial: Trial, folder: Path) -> np.ndarray:
    weights = [file_digest(path) for path in trial.weights.files]
    asked = [repr(trial.settings), trial.run.negative, trial.problem.latents.tolist()]
    path = folder / f"{value_digest([weights, asked, CONVERGED_STEPS])}.npy"
    if not path.exists():
        videos = trial.pixels(trial.converged())
        with atomic_path(path) as temporary, open(temporary, "wb") as file:
            np.save(file, videos)
    return np.load(path)


def row(generator: LoadingGenerator, options: dict[str, Any], cache_folder: Path) -> list[object]:
    trial = Trial(generator, options)
    converged = converged_videos(trial, cache_folder)
    methods: list[Callable[[], np.ndarray]] = [trial.default, trial.fast, trial.euler]
    scores = [trial.score(method(), converged) for method in methods]
    return [f"{trial.settings.steps}, {trial.budget}", trial.right(converged), *scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="Folders with names such as opensora-0 and wan-1.")
    parser.add_argument("--cache_folder", type=Path, required=True, help="Keeps the converged videos.")
    parser.add_argument("--seed", type=int, default=23)
    parser.add_argument("--num_samples", type=int, default=2, help="For each of the 16 prompts.")
    asked = parser.parse_args()
    shared = {"seed": asked.seed, "num_samples": asked.num_samples, "captions": list(PROMPTS), "fps": FPS}
    shared |= {"use_vae_decode": False, "batch_size": len(PROMPTS), "cpu_threads": 1}
    titles = ["Model", "Guidance", "Steps", "Converged, right", "Default", "`fast`", "Euler"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for model in asked.models:
        family = model.name.partition("-")[0]
        if family not in GUIDANCE:
            parser.error(f"The name of {model} begins with neither {' nor '.join(GUIDANCE)}.")
        options = shared | OPTIONS[family] | {"ckpt_path": str(model)}
        config = resolve(SampleConfig, [Layer("bench", options)])
        device.start(config.runtime)
        generator = open_generator(config)
        for guidance in GUIDANCE[family]:
            cells = row(generator, options | {"guidance_scale": guidance}, asked.cache_folder)
            print("|", " | ".join(map(str, [model.name, f"{guidance:g}", *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
