"""`bench`: fixed workloads through the real training step."""

import json
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor, bfloat16, nn, ops

from mindone_opensora.backend import device, onednn
from mindone_opensora.backend.graph import from_array, to_device
from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.commands.dry_run import dry_run, synthetic_batch
from mindone_opensora.commands.recipes import open_diffusion_recipe
from mindone_opensora.commands.train import build_steps
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig, LoraConfig
from mindone_opensora.config.load import Layer, resolve, train_schema
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.topology import Topology

log = logging.getLogger(__name__)

TIMED_STEPS = 7
_EVERY_WORKLOAD = {
    "vae_checkpoint": "random:full",  # only their sizes are read
    "t5_model_name_or_path": "random:xxl",
    "freeze_y_embedder": True,
    "mask_ratios": {"image_head": 1.0},
    "optim_eps": 1e-15,
}
_FULL_SIZE = {"use_recompute": True, "dynamic_shapes": False}


class Workload(NamedTuple):
    where: str  # "dry run", "traced dry run", "CPU" or "Ascend"
    shape: BatchShape
    settings: dict[str, Any]
    ranks: int = 1
    text_tokens: int = 300
    nominal_gflop: float = 0  # as the baselines count it

    def config(self, **changes: Any) -> DiffusionConfig:
        layers = [Layer("bench", part) for part in (_EVERY_WORKLOAD, self.settings, changes)]
        config = resolve(train_schema(layers), layers)
        assert isinstance(config, DiffusionConfig)
        return config


_720P, _SMALL = BatchShape(1, 51, 720, 1280), BatchShape(1, 17, 256, 256)
WORKLOADS = {
    "720p": Workload("dry run", _720P, _FULL_SIZE),
    "720p-zero2": Workload("dry run", _720P, {**_FULL_SIZE, "zero_stage": 2}, ranks=8),
    "720p-traffic": Workload("traced dry run", _720P, _FULL_SIZE),  # apart, since tracing slows the first step
    "narrow": Workload("CPU", _SMALL, {"depth": 4, "hidden_size": 288, "num_heads": 4}, 1, 40, 78),
    "wide": Workload("CPU", _SMALL, {"depth": 1}, 1, 40, 295),
    "card-720p": Workload("Ascend", _720P, _FULL_SIZE),
    "card-360p": Workload("Ascend", BatchShape(8, 51, 360, 640), {"use_recompute": True, "dynamic_shapes": True}),
}


class _Product(nn.Cell):
    def construct(self, left: Tensor, right: Tensor) -> Tensor:
        return ops.matmul(left, right)


def _seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def matrix_rate() -> float:
    """FLOP/s of fp32 products of 2048 cubed: the best of six each, by NumPy and by MindSpore."""
    matrix = np.random.default_rng(0).random((2048, 2048), np.float32)
    tensor, product = Tensor(matrix), _Product()
    ways = (lambda: matrix @ matrix, lambda: product(tensor, tensor).asnumpy())
    return 2 * 2048**3 / min(_seconds(way) for way in ways for _ in range(6))


def card_matrix_rate() -> float:
    """FLOP/s of bf16 products of 8192 cubed, the best of six."""
    matrix, product = to_device(from_array(np.random.default_rng(0).random((8192, 8192)), bfloat16)), _Product()

    def multiply() -> None:
        product(matrix, matrix)
        device.wait()

    return 2 * 8192**3 / min(_seconds(multiply) for _ in range(6))


def step_seconds(workload: Workload) -> tuple[float, DiffusionModel]:
    """The median of whole updates after the first: draws, gradients, clipping, AdamW and EMA."""
    config = workload.config()
    recipe = open_diffusion_recipe(config)
    (step,) = build_steps(config, recipe, [workload.shape], Topology(), None).values()
    batch, rng = synthetic_batch(recipe, workload.shape, False, workload.text_tokens), np.random.default_rng(0)

    def update() -> None:
        step.accumulate(recipe.prepare(batch, rng))
        if not np.isfinite(step.update(1e-5).grad_norm):
            raise UserError("The benchmark's gradient is not finite.", "Run `mindone-opensora doctor`.")
        device.wait()

    update()
    return statistics.median(_seconds(update) for _ in range(TIMED_STEPS)), recipe.model


def traffic(workload: Workload) -> dict[str, float]:
    """GiB read and written in one step: in all, and by the ten costliest kinds of kernel."""
    moved = Counter(dry_run(workload.config(), [workload.shape], workload.ranks, trace=True).bytes_moved)
    return {"moved_gib": moved.total() / 2**30} | {kernel: size / 2**30 for kernel, size in moved.most_common(10)}


def measure(workload: Workload, card_tflops: float | None) -> dict[str, float]:
    if workload.where == "traced dry run":
        return traffic(workload)
    if workload.where == "dry run":
        report = dry_run(workload.config(), [workload.shape], workload.ranks)
        figures = {"peak_gib": report.peak_gib, "kernels": sum(report.kernels.values())}
        return figures | {"first_step_cpu_s": report.cpu_s, "host_gib": report.host_gib}
    device.start(RuntimeConfig.model_validate({"device_target": workload.where}))
    seconds, model = step_seconds(workload)
    if workload.where == "CPU":
        rate = matrix_rate()
        return {
            "step_s": seconds,
            "gemm_share": workload.nominal_gflop * 1e9 / seconds / rate,
            "gemm_gflops": rate / 1e9,
        }
    tokens = model.activations(workload.shape, 1, LoraConfig()).tokens
    rates = {"samples_per_s": workload.shape.samples / seconds, "tokens_per_s": tokens / seconds}
    peak, rate = device.peak_memory() / 2**30, card_tflops * 1e12 if card_tflops else card_matrix_rate()
    return {
        "step_s": seconds,
        **rates,
        "mfu": model.flops(workload.shape, workload.text_tokens) / seconds / rate,
        "card_tflops": rate / 1e12,
        "peak_gib": peak,
    }


def bench(names: Sequence[str], as_json: bool, card_tflops: float | None) -> None:
    """By default a card's workloads where there is one, and otherwise those of the dry run and the CPU."""
    usual = ("Ascend",) if device.detect() == "Ascend" else ("dry run", "CPU")
    names = names or [name for name, workload in WORKLOADS.items() if workload.where in usual]
    for name in names:
        if name not in WORKLOADS:
            raise UserError(
                f"The workload '{name}' is unknown.", suggest(name, WORKLOADS) or f"Use {', '.join(WORKLOADS)}."
            )
    if {"CPU", "Ascend"} <= {WORKLOADS[name].where for name in names}:
        raise UserError("One process cannot time both the CPU and a card.", "Run those workloads in two commands.")
    onednn.favour_products()  # no workload has a VAE
    results: dict[str, dict[str, Any]] = {}
    for name in names:
        log.info("Measuring %s (%s)", name, WORKLOADS[name].where)
        figures = {key: round(value, 4) for key, value in measure(WORKLOADS[name], card_tflops).items()}
        label = device.label() if WORKLOADS[name].where == "Ascend" else {}
        results[name] = figures | label
        if not as_json:
            where = label.get("device", WORKLOADS[name].where)
            print(f"{name} ({where}): " + ", ".join(f"{key} {value:g}" for key, value in figures.items()))
    if as_json:
        print(json.dumps(results, indent=2))
