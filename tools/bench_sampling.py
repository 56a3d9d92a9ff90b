"""`fast` beside the default sampler, plain Euler and the methods that were dropped, on a model of the demo's clips.

python tools/bench_sampling.py outputs/demo/model --guidance_scale 1.5
python tools/bench_sampling.py WAN/model --guidance_scale 2 --negative_prompt "a ball"    # from check_wan.py

PSNR is of the pixels of all videos, against the converged solution from the same noise and guidance. An evaluation is
one half of guidance. Each rival gets as many as `fast`. Times are of denoising alone, and the best of `--rounds`.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import to_array
from mindone_opensora.commands.calibrate import calibrate
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.demo.clips import FPS, PROMPTS, judge
from mindone_opensora.modeling.diffusion import Predict, Prompts, Step
from mindone_opensora.modeling.flow import euler_steps
from mindone_opensora.modeling.multistep import fast_steps, multistep, spaced_times
from mindone_opensora.modeling.unipc import unipc_steps
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator, open_generator
from mindone_opensora.sampling.guidance import Guided
from mindone_opensora.sampling.reuse import Reusing
from mindone_opensora.sampling.sampler import noise_source

Result = tuple[np.ndarray, float]  # latents, and the evaluations that they took


class Problem:
    """One batch of all prompts, with a method for each way to solve it."""

    def __init__(self, generator: Generator, options: dict) -> None:
        self.run = run = Generation(generator, resolve(SampleConfig, [Layer("bench", options)]))
        self.settings, self.process = run.settings, run.model.process(run.settings)
        self.budget = fast_steps(self.settings.steps)
        self.sampler = generator.sampler(BatchShape(len(run.requests), *self.settings[:3]))
        self.sources = [noise_source(options["seed"], each.prompt, each.repeat) for each in run.requests]
        embeddings = run.embed(run.requests, keep_encoder=True)
        texts = [embeddings[each.texts[0]] for each in run.requests]
        prompts = Prompts(texts, self.sources, None if run.negative is None else embeddings[run.negative])
        self.guided = self.sampler.guided(self.settings, prompts)
        own, negative = run.model.conditions(
            self.settings, prompts._replace(text_length=run.model.architecture.model_max_length)
        )
        self.halves = [Guided(self.guided.graphs, each, None, self.guided.weight_at) for each in (own, own | negative)]
        self.noise = self.sampler.first_latents(self.settings, self.sources)
        self.ratios = np.ones((len(self.noise), self.noise.shape[2]))

    def _flow(self, *state: np.ndarray) -> np.ndarray:
        return self.guided(*state)[:, : self.noise.shape[1]]

    def _last(self, steps: Iterator[Step]) -> np.ndarray:
        return list(steps)[-1].latents

    def _multistep(self, predict: Predict, times: np.ndarray) -> np.ndarray:
        return self._last(multistep(predict, self.noise, self.process, times, self.ratios, self.noise.copy))

    def _usual(self, predict: Predict) -> np.ndarray:
        return self.sampler.denoise(self.settings, predict, self.sources)

    def default(self) -> Result:
        return self._usual(self.guided), 2 * self.settings.steps

    def fast(self, steps: int) -> Result:
        return self.sampler.denoise(self.settings._replace(fast_steps=steps), self.guided, self.sources), 2 * steps

    def euler(self) -> Result:
        times = np.repeat(self.process.times(np.linspace(1, 0, self.budget + 1))[:, None], len(self.noise), 1)
        return self._last(euler_steps(self.guided, self.noise, times, self.ratios, np.zeros)), 2 * self.budget

    def evenly_spaced(self) -> Result:
        return self._multistep(self.guided, self.process.times(np.linspace(1, 0, self.budget, False))), 2 * self.budget

    def unipc(self) -> Result:
        times = np.append(np.minimum(spaced_times(self.process, self.budget), 999), 0).astype(np.float64)
        return self._last(unipc_steps(self._flow, self.noise, times, self.ratios == 1)), 2 * self.budget

    def sparing_guidance(self, reuses: bool) -> Result:
        """Half of the steps leave out the second half of guidance: every other one, or else the last ones."""
        steps, gaps, calls = int(self.budget / 0.75), [], []

        def predict(*state: np.ndarray) -> np.ndarray:
            now, prompted = float(state[1][0]), self.halves[0](*state)
            calls.append(now)
            if len(calls) % 2 if reuses else len(calls) <= steps // 2:
                gaps.append((now, prompted - self.halves[1](*state)))
            then, gap = gaps[-1]
            if then != now and not reuses:
                return prompted
            if then != now and len(gaps) > 1:
                gap = gap + (gap - gaps[-2][1]) * (now - then) / (then - gaps[-2][0])
            return prompted + (self.settings.guidance - 1) * gap

        return self._multistep(predict, spaced_times(self.process, steps)), len(calls) + len(gaps)

    def easycache(self, threshold: float) -> Result:
        """Reuse output minus input, until the change that the last two evaluations foretell adds up to this."""
        computed: list[tuple[np.ndarray, np.ndarray]] = []
        inputs: list[np.ndarray] = []
        debt = 0.0

        def predict(latents: np.ndarray, *rest: np.ndarray) -> np.ndarray:
            nonlocal debt
            inputs.append(latents)
            if 3 < len(inputs) < self.settings.steps:
                (older, older_flow), (last, flow) = computed[-2:]
                rate = np.abs(flow - older_flow).mean() / np.abs(last - older).mean()
                debt += rate * np.abs(latents - inputs[-2]).mean() / np.abs(flow).mean()
                if debt < threshold:
                    return flow - (latents - last)  # the method is stated for noise minus data
            debt = 0.0
            computed.append((latents, self._flow(latents, *rest)))
            return computed[-1][1]

        return self._usual(predict), 2 * len(computed)

    def magcache_steps(self) -> frozenset[int]:
        """Choose steps by how the size of the blocks' residual changes, with the threshold that meets the budget."""
        sizes = []

        def predict(*state: np.ndarray) -> np.ndarray:
            prediction, residual = self.guided.with_residual(*state)
            sizes.append(np.linalg.norm(to_array(residual), axis=-1))
            return prediction

        def chosen(threshold: float) -> frozenset[int]:
            steps, debt = [0], 0.0
            for index in range(1, len(sizes)):
                debt += abs(1 - np.mean(sizes[index] / sizes[steps[-1]]))
                if debt > threshold:
                    steps, debt = [*steps, index], 0.0
            return frozenset(steps)

        self._usual(predict)
        return next(steps for steps in map(chosen, np.geomspace(1e-3, 10, 200)) if len(steps) <= self.budget)

    def reusing(self, steps: frozenset[int]) -> Result:
        return self._usual(Reusing(self.guided, steps, self.settings.steps, np.asarray)), 2 * len(steps)

    def pixels(self, latents: np.ndarray) -> np.ndarray:
        return np.stack([self.run.decode(latent) for latent in latents])


def rivals(scored: Problem, generator: Generator, options: dict) -> dict[str, Callable[[], Result]]:
    """Their thresholds and steps are fitted on other noise than is scored."""
    options = options | {"seed": options["seed"] + 1, "num_samples": 1}
    fitting, low, high = Problem(generator, options), 0.01, 3.0
    for _ in range(6):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if fitting.easycache(middle)[1] > 2 * scored.budget else (low, middle)
    with tempfile.TemporaryDirectory() as folder:
        asked = {"speedup": scored.settings.steps / scored.budget, "output_path": folder}
        files = calibrate(resolve(CalibrateConfig, [Layer("bench", options | asked)]))
        by_steps = next(path for path in files if path.stem == "computed_steps")
        calibrated = frozenset(resolve(SampleConfig, read_layers(by_steps)).reuse.computed_steps)
    return {
        "Adams-Bashforth, evenly spaced": scored.evenly_spaced,
        "UniPC, spaced as `fast`": scored.unipc,
        "`fast`, guidance reused in every other step": partial(scored.sparing_guidance, True),
        "`fast`, no guidance in the last half": partial(scored.sparing_guidance, False),
        "EasyCache": partial(scored.easycache, high),
        "MagCache": partial(scored.reusing, fitting.magcache_steps()),
        "`computed_steps` from `calibrate`": partial(scored.reusing, calibrated),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ckpt_path")
    parser.add_argument("--guidance_scale", type=float, required=True)
    parser.add_argument("--negative_prompt", default="")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--num_samples", type=int, default=2, help="For each of the 16 prompts.")
    parser.add_argument("--cpu_threads", type=int)
    parser.add_argument("--converged_steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no_rivals", action="store_true", help="Only the default, `fast` and Euler.")
    options = vars(parser.parse_args())
    converged_steps, rounds, no_rivals = (options.pop(name) for name in ("converged_steps", "rounds", "no_rivals"))
    options |= {"captions": list(PROMPTS), "fps": FPS, "batch_size": len(PROMPTS), "use_vae_decode": False}
    config = resolve(SampleConfig, [Layer("bench", options)])
    device.start(config.runtime)
    generator = open_generator(config)
    problem = Problem(generator, options)
    converged = problem.pixels(problem.fast(converged_steps)[0]).astype(np.float64)
    methods = {"Default": problem.default, "`fast`": partial(problem.fast, problem.budget), "Euler": problem.euler}
    methods |= {} if no_rivals else rivals(problem, generator, options)

    seconds, results = dict.fromkeys(methods, np.inf), {}
    for _ in range(rounds):
        for name, method in methods.items():
            started = time.perf_counter()
            results[name] = method()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    print("| Method | Evaluations | Seconds | Speed-up | PSNR, dB | Right |\n|---|---|---|---|---|---|")
    for name, (latents, evaluations) in results.items():
        videos = problem.pixels(latents)
        psnr = 10 * np.log10(255**2 / np.square(videos - converged).mean())
        right = sum(
            judge(video) == PROMPTS[each.prompt] for video, each in zip(videos, problem.run.requests, strict=True)
        )
        times = f"{seconds[name]:.2f} | {seconds['Default'] / seconds[name]:.2f}"
        print(f"| {name} | {evaluations} | {times} | {psnr:.1f} | {right} of {len(videos)} |")


if __name__ == "__main__":
    main()
