"""Puts a config's real training step, or the sampler, through the Ascend dry run."""

import dataclasses
import json
import resource
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.backend import device, dryrun, fast_kernels
from mindone_opensora.base.files import read_json, write_json
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import Layer, flat_settings, resolve, train_schema
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Topology, connect, zero_group_size
from mindone_opensora.planning.card_model import kind_of
from mindone_opensora.planning.setup import Kept
from mindone_opensora.sampling.experts import Experts
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import LoadingGenerator
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.embeddings import made_up_captions
from mindone_opensora.training.objectives.objective import open_objective


class Report(NamedTuple):
    peaks_gib: list[float]  # for each shape, without kernel workspace and communication buffers
    kernels: dict[str, int]  # launches of each
    collectives: dict[str, Counter[str]]  # launches of each, by the name of their group
    launches: list[dryrun.Launch]  # if traced
    cpu_s: float  # from the first batch on, so mostly compilation
    host_gib: float
    held_gib: float  # what stays on the card between updates

    @property
    def peak_gib(self) -> float:
        return max(self.peaks_gib)

    @property
    def bytes_moved(self) -> Counter[str]:
        """For each kind of kernel, the sizes of its inputs and outputs. Needs `trace`."""
        moved: Counter[str] = Counter()
        for launch in self.launches:
            moved[kind_of(launch)] += launch.bytes_moved
        return moved


def dry_run(
    config: TrainConfig,
    shapes: Sequence[BatchShape],
    ranks: int = 1,
    with_vae: bool = False,
    sampling: dict[str, Any] | None = None,
    trace: bool = False,
    kept: Kept | None = None,
) -> Report:
    """Run one update for each shape, as rank 0 of `ranks`. Captions have the greatest length.

    With `sampling`, which holds options of `sample`, each shape is sampled in two steps instead. `kept` replaces the
    choice of what to recompute, so that a few blocks can stand for the many of a full-size network.
    """
    request: dict[str, Any] = {"config": config.model_dump(mode="json"), "shapes": shapes}
    request |= {"ranks": ranks, "with_vae": with_vae, "sampling": sampling, "kept": kept}
    with dryrun.simulated_process(["-m", __name__, json.dumps(request)], ranks, trace) as folder:
        kernels, launches = dryrun.launched_kernels(folder), dryrun.traced_launches(folder)
        collectives = dryrun.launched_collectives(folder)
        return Report(
            kernels=dict(kernels), collectives=collectives, launches=launches, **read_json(folder / "report.json")
        )


def _train(
    config: TrainConfig, shapes: list[BatchShape], topology: Topology, with_vae: bool, kept: Kept | None
) -> Iterator[None]:
    """Yield once it is built, and after each shape."""
    objective = open_objective(config)
    steps = build_steps(config, objective, shapes, topology, None, kept)
    yield
    for shape in shapes:
        for step in steps.values():
            for _ in range(config.optimizer.gradient_accumulation_steps):
                prepared = objective.prepare(objective.blank_batch(shape, with_vae), np.random.default_rng(0))
                step.accumulate(step.trained.inputs_for(1, prepared))
            step.update(config.optimizer.start_learning_rate)
        yield


def _sample(
    config: TrainConfig, shapes: list[BatchShape], topology: Topology, with_vae: bool, options: dict[str, Any]
) -> Iterator[None]:
    """Yield as `_train` does. `with_vae` runs T5 too, as `sample` does."""
    assert isinstance(config, DiffusionConfig)
    model = Denoising(config).model
    model.fit_to_encoders()
    described = loading.describe_architecture(model.architecture) | {"sampling_defaults": model.record()}
    weights = dataclasses.replace(loading.new_weights(model.architecture, config.run.seed), config=described)
    shared = config.runtime.model_dump() | {
        "vae_dtype": flat_settings(config)["vae_dtype"],
        "t5_dtype": model.text.precision,
    }
    shared |= {"vae_micro_batch_size": model.vae.frames_per_call, "use_vae_decode": with_vae, "sampling_steps": 2}
    shared |= options
    generator = LoadingGenerator(Experts([weights]), resolve(SampleConfig, [Layer("The dry run", shared)]), topology)
    yield
    for count, frames, *size in shapes:
        own = {"captions": ["a " * 1024] * count, "num_frames": frames, "image_size": size}
        generation = Generation(generator, resolve(SampleConfig, [Layer("The dry run", shared | own)]))
        embeddings = (
            generation.embed(generation.requests) if with_vae else defaultdict(lambda: made_up_captions(model, 1)[0])
        )
        list(generation.videos(generation.requests, embeddings))
        yield


def _simulate(request: dict[str, Any]) -> None:
    config = train_schema([Layer("The config", request["config"])]).model_validate(request["config"])
    device.start(config.runtime.model_copy(update={"device_target": "Ascend"}), simulated=True)
    fast_kernels.use(config.runtime.fast_kernels)  # as on a card that passes their trial
    shards, ranks = config.parallel.sequence_parallel_shards, request["ranks"]
    topology = connect(shards, group_size=zero_group_size(config.parallel, ranks)) if ranks > 1 else Topology()
    shapes = [BatchShape(*shape) for shape in request["shapes"]]
    arguments = (config, shapes, topology, request["with_vae"])
    kept = request["kept"] and Kept(*request["kept"])
    work = _train(*arguments, kept) if request["sampling"] is None else _sample(*arguments, request["sampling"])
    next(work)
    clock = dryrun.work_clock()
    peaks, held = zip(*((device.peak_memory(), device.held_memory()) for _ in work), strict=True)
    report = {
        "peaks_gib": [peak / 2**30 for peak in peaks],
        "held_gib": held[-1] / 2**30,
        "cpu_s": clock(),
        "host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    write_json(Path("report.json"), report)


if __name__ == "__main__":
    _simulate(json.loads(sys.argv[1]))
