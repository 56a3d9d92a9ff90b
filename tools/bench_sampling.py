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


from mindone_opensora.diffusion.unipc import unipc_steps

from mindone_opensora.backend import device
from mindone_opensora.base.files import atomic_path, file_digest, value_digest
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.demo.clips import FPS, FRAMES, PROMPTS, judge
from mindone_opensora.diffusion.solvers import euler_steps
from mindone_opensora.modeling.diffusion import Prompts, Step
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator, open_generator
from mindone_opensora.sampling.sampler import noise_source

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


class Problem:
    """One batch of all prompts, with a method for each way to solve it."""

    def __init__(self, generator: Generator, options: dict[str, Any]) -> None:
        self.run = run = Generation(generator, resolve(SampleConfig, [Layer("bench", options | {"fast": True})]))
        self.settings, self.budget = run.settings._replace(fast_steps=None), run.settings.steps_taken
        self.sampler = generator.sampler(BatchShape(len(run.requests), *self.settings[:3]))
        self.sources = [noise_source(options["seed"], each.prompt, each.repeat) for each in run.requests]
        embeddings = run.embed(run.requests, keep_encoder=True)
        texts = [embeddings[each.texts[0]] for each in run.requests]
        prompts = Prompts(texts, self.sources, None if run.negative is None else embeddings[run.negative])
        self.guided = self.sampler.guided(self.settings, prompts)
        self.noise = self.sampler.first_latents(self.settings, self.sources)
        self.ratios = np.ones((len(self.noise), self.noise.shape[2]))

    def _even_times(self, steps: int) -> np.ndarray:
        return self.run.model.process(self.settings).times(np.linspace(1, 0, steps + 1))

    def _flow(self, *state: np.ndarray) -> np.ndarray:
        return self.guided(*state)[:, : self.noise.shape[1]]

    def converged(self) -> np.ndarray:
        """Not by the solver of `fast`, whose own errors would then go unseen."""
        times = np.minimum(self._even_times(CONVERGED_STEPS).astype(np.float64), 999.99)
        return _last(unipc_steps(self._flow, self.noise, times, self.ratios == 1))

    def default(self) -> np.ndarray:
        return self.sampler.denoise(self.settings, self.guided, self.sources)

    def fast(self) -> np.ndarray:
        return self.sampler.denoise(self.run.settings, self.guided, self.sources)

    def euler(self) -> np.ndarray:
        times = np.repeat(self._even_times(self.budget)[:, None], len(self.noise), 1)
        return _last(euler_steps(self.guided, self.noise, times, self.ratios, np.zeros))

    def pixels(self, latents: np.ndarray) -> np.ndarray:
        return np.stack([self.run.decode(latent) for latent in latents])

    def right(self, videos: np.ndarray) -> int:
        return sum(judge(video) == PROMPTS[each.prompt] for video, each in zip(videos, self.run.requests, strict=True))

    def score(self, latents: np.ndarray, converged: np.ndarray) -> Score:
        videos = self.pixels(latents)
        squares = np.square(videos - converged.astype(np.float64)).reshape(len(videos), -1)
        psnr = 10 * np.log10(255**2 * squares.shape[1] / np.maximum(squares.sum(1), 1))  # finite for equal videos
        return Score(float(np.median(psnr)), float(np.quantile(psnr, 0.1)), self.right(videos))


def converged_videos(problem: Problem, folder: Path) -> np.ndarray:
    weights = [file_digest(path) for path in problem.run.generator.weights.files]
    asked = [repr(problem.settings), problem.run.negative, problem.noise.tolist()]
    path = folder / f"{value_digest([weights, asked, CONVERGED_STEPS])}.npy"
    if not path.exists():
        videos = problem.pixels(problem.converged())
        with atomic_path(path) as temporary, open(temporary, "wb") as file:
            np.save(file, videos)
    return np.load(path)


def row(generator: Generator, options: dict[str, Any], cache_folder: Path) -> list[object]:
    problem = Problem(generator, options)
    converged = converged_videos(problem, cache_folder)
    methods: list[Callable[[], np.ndarray]] = [problem.default, problem.fast, problem.euler]
    scores = [problem.score(method(), converged) for method in methods]
    return [f"{problem.settings.steps}, {problem.budget}", problem.right(converged), *scores]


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
