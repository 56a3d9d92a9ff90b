"""`bench`: fixed workloads through the real training step."""

import json
import logging
import statistics
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.backend import cpu, device
from mindone_opensora.backend.dryrun import Launch
from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.commands.extrapolation import measure_benchmark
from mindone_opensora.commands.rates import card_constants, card_matrix_rate, matrix_rates, seconds_of
from mindone_opensora.config.benchmarks import Benchmark
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig, LoraConfig
from mindone_opensora.config.load import Layer, resolve_training
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.planning.card_model import CardModel, seconds_by_kind
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.step import TrainStep

log = logging.getLogger(__name__)

TIMED_STEPS = 7
_EVERY_WORKLOAD = {
    "vae_checkpoint": "random:full",  # only their sizes are read
    "t5_model_name_or_path": "random:xxl",
    "cache_folder": "unused",  # so that no room is planned for them
    "freeze_y_embedder": True,
    "mask_ratios": {"image_head": 1.0},
    "optim_eps": 1e-15,
}
_FULL_SIZE = {"use_recompute": True, "dynamic_shapes": False}


class Workload(NamedTuple):
    where: str  # "dry run", "traffic", "CPU" or "Ascend"
    shape: BatchShape
    settings: dict[str, Any]
    ranks: int = 1
    text_tokens: int = 300
    nominal_gflop: float = 0  # as the baselines count it

    def config(self, **changes: Any) -> DiffusionConfig:
        config = resolve_training([Layer("bench", part) for part in (_EVERY_WORKLOAD, self.settings, changes)])
        assert isinstance(config, DiffusionConfig)
        return config


_720P, _360P, _SMALL = BatchShape(1, 51, 720, 1280), BatchShape(8, 51, 360, 640), BatchShape(1, 17, 256, 256)
_BUCKETED = {"use_recompute": True, "dynamic_shapes": True}
_CAPPED = {**_BUCKETED, "zero_stage": 2, "max_device_memory": "55GB"}
WORKLOADS = {
    "720p": Workload("dry run", _720P, _FULL_SIZE),
    "720p-zero2": Workload("dry run", _720P, {**_FULL_SIZE, "zero_stage": 2}, ranks=8),
    "720p-traffic": Workload("traffic", _720P, _FULL_SIZE),
    "360p-zero2": Workload("dry run", _360P, {**_CAPPED, "use_recompute": "full"}, ranks=8),
    "360p-auto": Workload("dry run", _360P, {**_CAPPED, "use_recompute": "auto"}, ranks=8),
    "narrow": Workload("CPU", _SMALL, {"depth": 4, "hidden_size": 288, "num_heads": 4}, 1, 40, 78),
    "wide": Workload("CPU", _SMALL, {"depth": 1}, 1, 40, 295),
    "card-constants": Workload("Ascend", _720P, {}),
    "card-720p": Workload("Ascend", _720P, _FULL_SIZE),
    "card-360p": Workload("Ascend", _360P, _BUCKETED),
}


class Timed(NamedTuple):
    """Whole updates: draws, gradients, clipping, AdamW and EMA."""

    objective: Denoising
    step: TrainStep
    update: Callable[[], None]


def compiled_update(workload: Workload) -> Timed:
    config = workload.config()
    objective = Denoising(config)
    (step,) = build_steps(config, objective, [workload.shape], Topology(), None).values()
    batch, rng = objective.blank_batch(workload.shape, False, workload.text_tokens), np.random.default_rng(0)

    def update() -> None:
        step.accumulate(objective.prepare(batch, rng))
        if not np.isfinite(step.update(1e-5).grad_norm):
            raise UserError("The benchmark's gradient is not finite.", "Run `mindone-opensora doctor`.")
        device.wait()

    update()
    return Timed(objective, step, update)


def traffic(workload: Workload) -> dict[str, float]:
    """GiB read and written in one step: in all, and by the ten costliest kinds of kernel."""
    moved = dry_run(workload.config(), [workload.shape], workload.ranks, trace=True).bytes_moved
    return {"moved_gib": moved.total() / 2**30} | {kernel: size / 2**30 for kernel, size in moved.most_common(10)}


def kernel_figures(launches: Sequence[Launch], ranks: int) -> dict[str, Any]:
    seconds = seconds_by_kind(launches, CardModel(), ranks)
    return {
        "moved_gib": sum(launch.bytes_moved for launch in launches) / 2**30,
        "estimated_seconds": sum(seconds.values()),
        "estimated_seconds_by_kind": {kind: round(value, 3) for kind, value in islice(seconds.items(), 8)},
    }


def in_the_dry_run(workload: Workload) -> dict[str, Any]:
    report = dry_run(workload.config(), [workload.shape], workload.ranks, trace=True)
    figures = {"peak_gib": report.peak_gib, "kernels": sum(report.kernels.values())}
    figures |= {"first_step_cpu_s": report.cpu_s, "host_gib": report.host_gib}
    return figures | kernel_figures(report.launches, workload.ranks)


def on_a_card(workload: Workload, timed: Timed, seconds: float, card_tflops: float | None) -> dict[str, float]:
    model, config = timed.objective.model, workload.config()
    tokens = model.activations(workload.shape, 1, LoraConfig()).tokens
    peak, rate = device.peak_memory() / 2**30, card_tflops * 1e12 if card_tflops else card_matrix_rate()
    times = timed.objective.times(
        timed.objective.memory([workload.shape]), CardModel(), bool(config.runtime.dynamic_shapes)
    )
    setup = Setup.of(config, 1).keeping(timed.step.kept)
    return {
        "step_s": seconds,
        "estimated_seconds": times.batch_seconds(workload.shape, setup) + times.update_seconds(setup),
        "samples_per_s": workload.shape.samples / seconds,
        "tokens_per_s": tokens / seconds,
        "mfu": model.flops(workload.shape, workload.text_tokens) / seconds / rate,
        "card_tflops": rate / 1e12,
        "peak_gib": peak,
    }


def measure(workload: Workload, card_tflops: float | None) -> dict[str, Any]:
    if workload.where in ("traffic", "dry run"):
        return traffic(workload) if workload.where == "traffic" else in_the_dry_run(workload)
    device.start(RuntimeConfig.model_validate({"device_target": workload.where}))
    if workload is WORKLOADS["card-constants"]:
        return card_constants()
    timed = compiled_update(workload)
    seconds = statistics.median(seconds_of(timed.update) for _ in range(TIMED_STEPS))
    if workload.where == "Ascend":
        return on_a_card(workload, timed, seconds, card_tflops)
    rates = [rate / 1e9 for rate in matrix_rates()]
    figures = {"step_s": seconds, "gemm_share": workload.nominal_gflop / seconds / max(rates)}
    return figures | {"gemm_gflops": max(rates), "mindspore_gflops": rates[1]}


def _choose_kernels(steps: Sequence[Workload]) -> None:
    """As `train` does, and before any workload takes the card."""
    if steps:
        device.start(RuntimeConfig(device_target="Ascend"))
        kernel_trial.agree(kernel_trial.strictest([kernel_trial.for_training(each.config()) for each in steps]))


def in_words(figures: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} ({in_words(value)})" if isinstance(value, dict) else f"{key} {value:g}"
        for key, value in figures.items()
    )


def families_benchmarks() -> dict[str, Benchmark]:
    return {name: each for family in FAMILIES.values() for name, each in family.benchmarks.items()}


def bench(names: Sequence[str], as_json: bool, card_tflops: float | None) -> None:
    """By default a card's workloads where there is one, and otherwise the usual ones of the dry run and the CPU."""
    on_card = [name for name, workload in WORKLOADS.items() if workload.where == "Ascend"]
    names = names or (on_card if device.detect() == "Ascend" else ["720p", "720p-zero2", "narrow", "wide"])
    benchmarks = families_benchmarks()
    places = {name: workload.where.replace("traffic", "traced dry run") for name, workload in WORKLOADS.items()}
    places |= dict.fromkeys(benchmarks, "dry run of a few blocks")
    for name in names:
        if name not in places:
            raise UserError(f"The workload '{name}' is unknown.", suggest(name, places) or f"Use {', '.join(places)}.")
    if {"CPU", "Ascend"} <= {places[name] for name in names}:
        raise UserError("One process cannot time both the CPU and a card.", "Run those workloads in two commands.")
    cpu.favour_products()  # no workload has a VAE
    _choose_kernels([WORKLOADS[name] for name in names if name in on_card and name != "card-constants"])
    results: dict[str, dict[str, Any]] = {}
    for name in names:
        where = places[name]
        log.info("Measuring %s (%s)", name, where)
        found = measure_benchmark(benchmarks[name]) if name in benchmarks else measure(WORKLOADS[name], card_tflops)
        figures = {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in found.items()}
        label = device.label() if where == "Ascend" else {}
        results[name] = figures | label
        if not as_json:
            print(f"{name} ({label.get('device', where)}): {in_words(figures)}")
    if as_json:
        print(json.dumps(results, indent=2))
