"""`plan`: what fits on a card and how long it takes, before one is booked."""

import json
import logging
import math
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from mindone_opensora.backend.card import MARGIN, cap_gib
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.base.host import GIB
from mindone_opensora.commands.download import STAND_INS, downloads_of
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.commands.plan_job import job_report, print_downloads, print_job
from mindone_opensora.config.buckets import MAX_BATCH_SIZE, BatchShape
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.config.load import changed, dump, flat_settings
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.parallel.topology import zero_group_size
from mindone_opensora.planning.card_model import CARDS, read_card_model
from mindone_opensora.planning.memory import DenoiserMemory, MemoryModel, choose_kept
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.planning.setup import Setup
from mindone_opensora.planning.zero_groups import Grouping, best_grouping
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.training.build import has_dynamic_shapes
from mindone_opensora.training.objectives.objective import Objective, open_objective, open_training_set

log = logging.getLogger(__name__)

_MOST_CARDS = 65_536
CAVEAT = (
    "These are estimates, fitted to the Ascend dry run and never compared with a card. Kernel workspace and "
    f"communication buffers are not counted; {MARGIN:.0%} of the cap is kept free for them."
)
TIME_CAVEAT = (
    "Seconds are estimates for {card}, without loading data. On published steps that it was not fitted to, "
    "the method is off by -10 to +21%, and by +53% beside MindIE's own kernels."
)


def _without_downloads(config: TrainConfig) -> TrainConfig:
    """Only the networks' sizes matter here, so weights that are not on this machine are taken to be released ones."""
    config = changed(config, "plan", config.offline_settings())
    sources = flat_settings(config)
    changes: dict[str, str | None] = {}
    for name, replacement in STAND_INS.items():
        source = sources.get(name)
        if source and not source.startswith(RANDOM_PREFIX):
            if Path(source).exists():
                changes[name] = str(Path(source).resolve())
            else:
                log.info("%s is not a local path; taking it to have the released model's size.", source)
                changes[name] = replacement
    return changed(config, "plan", changes)


def _largest_batch(memory: MemoryModel, setup: Setup, shapes: list[BatchShape], budget: float) -> int:
    low, high = 0, MAX_BATCH_SIZE
    while low < high:
        middle = (low + high + 1) // 2
        fits = all(memory.peak_gib(shape._replace(samples=middle), setup) <= budget for shape in shapes)
        low, high = (middle, high) if fits else (low, middle - 1)
    return low


def _setups_by_cost(given: Setup, config: TrainConfig, can_stream: bool) -> Iterator[Setup]:
    """Sharding costs least time, then recomputation, splitting samples, streaming blocks, and the host's optimizer."""
    shards = [count for count in range(1, given.cards + 1 if config.splits_samples else 2) if given.cards % count == 0]
    stages = range(4 if given.cards > 1 else 1)
    streams = list(product((False, True), repeat=2)) if can_stream else [(False, False)]
    for offload, streamed, count, recompute, stage in product((False, True), streams, shards, (False, True), stages):
        setup = Setup(given.cards, stage, recompute, count, offload, given.accumulates)
        if recompute or not any(streamed):
            yield setup._replace(offload_parameters=streamed[0], offload_activations=streamed[1])


def _rebalanced(config: TrainConfig, memory: MemoryModel, rows: list[dict[str, Any]]) -> TrainConfig:
    """Choose batch sizes whose arithmetic is near that of the median batch, and that fit."""
    costs = [memory.arithmetic(BatchShape(1, *row["shape"])) for row in rows]
    target = statistics.median(cost * row["batch_size"] for cost, row in zip(costs, rows, strict=True))
    table = {name: dict(lengths) for name, lengths in (config.data.bucket_config or {}).items()}
    for cost, row in zip(costs, rows, strict=True):
        if not row["largest_batch"]:
            raise UserError(f"Not even one clip of {row['shape']} fits.", "Apply the suggested settings first.")
        lengths, frames = table[row["resolution"]], row["shape"][0]
        lengths[frames] = (lengths[frames][0], min(max(round(target / cost), 1), row["largest_batch"]))
    return changed(config, "plan", {"bucket_config": table})


def _of_the_buckets_alone(config: TrainConfig) -> list[tuple[str, list[BatchShape]]]:
    plain = {"datasets": [], "target_frames": [], "frame_extraction": "random"}
    return config.data.model_copy(update=plain).batch_shapes() if config.data.bucket_config else []


def _print(report: dict[str, Any]) -> None:
    line = "{:>10}  {:>14}  {:>5}  {:>8}  {:>11}  {:>4}  {:>13}  {:>16}".format
    print(
        line(
            "resolution",
            "largest shape",
            "batch",
            "peak GiB",
            "dry run GiB",
            "fits",
            "largest batch",
            "estimated s/step",
        )
    )
    for row in report["buckets"]:
        figures = (row["batch_size"], row["peak_gib"], row.get("dry_run_gib", "-"), "yes" if row["fits"] else "NO")
        seconds = row.get("estimated_seconds", "-")
        print(line(row["resolution"], "x".join(map(str, row["shape"])), *figures, row["largest_batch"], seconds))
    verdict = "fits" if report["fits"] else "does NOT fit"
    print(f"\nThe config {verdict} {report['budget_gib']:g} GiB of a {report['cap_gib']:g} GiB cap.")
    print(f"Each of the {report['cards']} card(s) also holds: {', '.join(report['encoders']) or 'no encoder'}.")
    print(f"In the backward pass, {report['recomputation']}.")
    if on_the_link := [row["estimated_link_seconds"] for row in report["buckets"] if "estimated_link_seconds" in row]:
        print(f"A step keeps the link to the host busy for up to {max(on_the_link)} s, beside the card's work.")
        print(f"Each rank locks {report['offloaded_gib']} GiB of the host's memory.")
    if groups := report.get("zero_groups"):
        size, peak = groups["zero_group_size"], groups["peak_gib"]
        seconds = f"an estimated {groups['estimated_seconds']} s instead of {groups['estimated_seconds_as_given']} s"
        print(f"With --zero_group_size {size}, the buckets' mean step takes {seconds}, and the peak is {peak} GiB.")
    if report["cheapest"]:
        print("Cheapest settings that fit:", *(f"--{name} {value}" for name, value in report["cheapest"].items()))
    else:
        print("No settings fit on these cards. Lower the batch sizes, cache the encoders' work, or use more cards.")
    if "sampling_gib" in report:
        print(f"Denoising one video of the largest size takes {report['sampling_gib']} GiB on one card.")
    if video := report.get("sampling"):
        size, minutes = "x".join(map(str, video["shape"])), video["estimated_seconds"] / 60
        print(f"Denoising {size} in {video['steps']} steps takes an estimated {minutes:.1f} minutes on one card.")
    print_downloads(report["downloads"])
    if "job" in report:
        print_job(report["job"])
    print(f"\n{CAVEAT}")
    if "time_caveat" in report:
        print(report["time_caveat"])


def _add_times(
    report: dict[str, Any], config: TrainConfig, times: DenoiserTime, worst: list[BatchShape], setup: Setup
) -> None:
    model, batches = times.model, config.optimizer.gradient_accumulation_steps
    steps = Defaults.of(model).under(SampleConfig()).sampling.sampling_steps
    for row, shape in zip(report["buckets"], worst, strict=True):
        row["estimated_seconds"] = round(times.step_seconds(shape, setup, batches), 2)
        if setup.streams:
            row["estimated_link_seconds"] = round(batches * times.link(shape, setup).busy, 2)
        row["estimated_seconds_per_video"] = round(steps * times.sampling_seconds(shape), 1)
    longest = max(report["buckets"], key=lambda row: row["estimated_seconds_per_video"])
    report["sampling"] = {
        "shape": longest["shape"],
        "steps": steps,
        "estimated_seconds": longest["estimated_seconds_per_video"],
    }
    report["time_caveat"] = TIME_CAVEAT.format(card=times.card.title)


def _describe(groups: Grouping) -> dict[str, Any]:
    return {
        "zero_group_size": groups.size,
        "peak_gib": round(groups.peak_gib, 1),
        "estimated_seconds": round(groups.seconds, 2),
        "estimated_seconds_as_given": round(groups.seconds_before, 2),
    }


def _dataset(config: TrainConfig, objective: Objective) -> Dataset | UserError | None:
    if not (config.data.csv_path or config.data.datasets or flat_settings(config).get("prompt_path")):
        return None
    try:
        return objective.with_companions(open_training_set(config), config.data)
    except UserError as error:
        return error


def plan(
    given: TrainConfig,
    cards: int,
    write_buckets: Path | None,
    confirm: bool,
    as_json: bool,
    card_constants: Path | None = None,
    card_name: str = "a2",
) -> dict[str, Any]:
    if not (card := CARDS.get(card_name.lower())):
        raise UserError(f"--card is {card_name}.", f"Use {', '.join(CARDS)}.")
    card = read_card_model(card_constants, card) if card_constants else card
    if cards > _MOST_CARDS:
        raise UserError(f"--cards is {cards}.", f"The limit is {_MOST_CARDS:,}.")
    if cards < 1 or cards % given.parallel.sequence_parallel_shards:
        shards = given.parallel.sequence_parallel_shards
        raise UserError(f"--cards is {cards}.", f"Use a positive multiple of sequence_parallel_shards, {shards}.")
    zero_group_size(given.parallel, cards)
    if write_buckets and given.data.image_size:
        raise UserError("There is only one bucket, so nothing to balance.", "Leave out --write_buckets.")
    if write_buckets and given.data.batch_shapes() != _of_the_buckets_alone(given):
        raise UserError(
            "--write_buckets balances bucket_config, and the datasets have sizes or lengths of their own.",
            "Leave it out.",
        )
    if write_buckets and write_buckets.exists():
        raise UserError(f"{write_buckets} exists.", "Choose another name for --write_buckets.")
    config = _without_downloads(given)
    objective, entries = open_objective(config), config.data.batch_shapes()
    shapes = [shape for _, sizes in entries for shape in sizes]
    dataset = _dataset(config, objective)  # first, since the files beside its clips may add tokens
    memory = objective.memory(shapes)
    setup = Setup.of(config, cards)
    cap = cap_gib(config.runtime, card.usable_gib)
    budget = cap * (1 - MARGIN)
    # What is kept gives way to larger batches, so the largest batch is found without it.
    least, setup = setup, setup.keeping(choose_kept(config, memory, shapes, setup, cap))
    worst = [max(sizes, key=lambda shape: memory.peak_gib(shape, setup)) for _, sizes in entries]
    rows: list[dict[str, Any]] = [
        {"resolution": name, "shape": list(shape[1:]), "batch_size": shape.samples}
        | {"peak_gib": round(memory.peak_gib(shape, setup), 1), "fits": memory.peak_gib(shape, setup) <= budget}
        | {"largest_batch": _largest_batch(memory, least, sizes, budget)}
        for (name, sizes), shape in zip(entries, worst, strict=True)
    ]
    if confirm:
        log.info("Running every bucket's largest shape through the dry run")
        peaks = dry_run(config, worst, cards, with_vae=memory.simulates_vae, kept=setup.kept).peaks_gib
        for row, peak in zip(rows, peaks, strict=True):
            peak += memory.unsimulated_gib
            row.update(dry_run_gib=round(peak, 1), fits=peak <= budget)
    can_stream = config.can_stream and isinstance(memory, DenoiserMemory) and memory.model.can_stream
    setups = _setups_by_cost(setup, config, can_stream)
    fitting = (s for s in setups if all(memory.peak_gib(x, s) <= budget for x in shapes))
    cheapest = next(fitting, None)
    report: dict[str, Any] = {
        "cards": cards,
        "cap_gib": cap,
        "budget_gib": math.floor(budget * 100) / 100,
        "encoders": list(memory.encoders),
        "buckets": rows,
        "fits": all(row["fits"] for row in rows),
        "cheapest": cheapest.options(can_stream) if cheapest else None,
        "recomputation": setup.kept.describe(),
        "caveat": CAVEAT,
    }
    if cheapest and setup.zero_group_size:  # the flags must undo the config's
        report["cheapest"]["zero_group_size"] = None
    if times := objective.times(memory, card, has_dynamic_shapes(config, shapes, objective.varies_shapes)):
        _add_times(report, config, times, worst, setup)
        if groups := best_grouping(config, memory, times, worst, cap, least):
            report["zero_groups"] = _describe(groups)
        if cheapest:
            suggested = changed(config, "plan", {"use_recompute": cheapest.use_recompute})
            if groups := best_grouping(suggested, memory, times, worst, cap, cheapest):
                report["cheapest"]["zero_group_size"] = groups.size
    try:
        if isinstance(dataset, UserError):
            raise dataset
        if dataset is not None:
            report["job"] = job_report(config, dataset, setup, (memory.parameters, memory.trained), times)
    except UserError as error:  # the rest needs no table, and is often planned before there is one
        log.warning("The job's length, cache and hours are left out. %s", error)
        report["job_error"] = str(error)
    if isinstance(memory, DenoiserMemory) and (peaks := list(filter(None, map(memory.sampling_gib, shapes)))):
        report["sampling_gib"] = round(max(peaks), 1)
    if isinstance(memory, DenoiserMemory) and setup.streams:
        report["offloaded_gib"] = round(max(memory.host_bytes(shape, setup) for shape in shapes) / GIB, 1)
    report["downloads"] = [download._asdict() for download in downloads_of(given)]
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if write_buckets:
        write_text(write_buckets, dump(_rebalanced(given, memory, rows)))
        log.info("Wrote a config with batches of like cost to %s", write_buckets)
    return report
