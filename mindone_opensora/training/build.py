"""Assembles a run from its config, cheap checks first."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.backend import card, device, kernels, transfers
from mindone_opensora.backend.card import cap_gib
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.base.host import host_memory, require_memory
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.load import dump
from mindone_opensora.config.schema import RunConfig, RuntimeConfig, TrainConfig
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.costs import DIVIDED_ATTENTION
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.losses import (
    caption_fault,
    require_most_of_each_table,
    warn_of_caption_losses,
)
from mindone_opensora.data.old_caches import in_old_files
from mindone_opensora.layers.streaming import stream_blocks
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.sharding import Sharding
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.planning.memory import DenoiserMemory, choose_kept
from mindone_opensora.planning.setup import EVERYTHING, NOTHING, Kept, Setup
from mindone_opensora.training import checkpoint, resume
from mindone_opensora.training.loop import Trainer
from mindone_opensora.training.metrics import writing
from mindone_opensora.training.objectives.objective import Objective, open_objective, open_training_set
from mindone_opensora.training.schedule import Progress
from mindone_opensora.training.step import Seat, TrainStep, whole_reader
from mindone_opensora.training.validation import Validation
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)

_BYTES_OF_A_PIXEL = 3 * 2  # as its clip is decoded, and again in the batch


def _shapes_vary(data: DataConfig, shapes: Sequence[BatchShape]) -> bool:
    return len(shapes) > 1 or (shapes[0].samples > 1 and not data.drop_remainder)


def has_dynamic_shapes(config: TrainConfig, shapes: Sequence[BatchShape], vary_anyway: bool = False) -> bool:
    chosen = config.runtime.dynamic_shapes
    return vary_anyway or _shapes_vary(config.data, shapes) if chosen is None else chosen


def require_one_graph(
    config: TrainConfig, shapes: Sequence[BatchShape], replicas: int, vary_anyway: bool = False
) -> None:
    """From stage 2 on the gradient graph holds collectives, and graphs for two shapes may order them differently."""
    runtime, stage = config.runtime, config.parallel.zero_stage
    static = runtime.dynamic_shapes is False and runtime.mode == 0
    if static and stage >= 2 and replicas > 1 and (vary_anyway or _shapes_vary(config.data, shapes)):
        raise UserError(
            f"At zero_stage {stage} all ranks must run one graph, and dynamic_shapes False compiles one per shape.",
            "Leave dynamic_shapes unset, use zero_stage 0 or 1, or train on one bucket with drop_remainder and "
            "short_clips drop.",
        )


def _has_formula(runtime: RuntimeConfig) -> bool:
    """Whether the formula for memory covers this device and these kernels."""
    is_half = kernels.resolve_precision(runtime.dtype) != "fp32"
    return is_half and runtime.enable_flash_attention is not False and card.is_910b_or_later()


def _kept(config: TrainConfig, objective: Objective, shapes: Sequence[BatchShape], ranks: int) -> Kept:
    mode = config.run.use_recompute
    if not config.streams and (not mode or (mode == "auto" and device.current() == "CPU")):  # which has no cap
        return EVERYTHING
    kept = NOTHING
    if device.current() == "Ascend" and _has_formula(config.runtime):
        cap = cap_gib(config.runtime, card.usable_gib())
        memory, setup = objective.memory(shapes), Setup.of(config, ranks)
        kept = choose_kept(config, memory, shapes, setup, cap)
        if isinstance(memory, DenoiserMemory) and not device.is_simulated():
            needed = max(memory.host_bytes(shape, setup.keeping(kept)) for shape in shapes)
            require_memory("Offloading", needed, host_memory(), "the host", "Try use_recompute full, or int8.")
    log.info("In the backward pass, %s.", kept.describe())
    return kept


def build_steps(
    config: TrainConfig,
    objective: Objective,
    shapes: Sequence[BatchShape],
    topology: Topology,
    found: Checkpoint | None,
    kept: Kept | None = None,
) -> dict[str, TrainStep]:
    """Set up the network, sharding, recomputation, optimizer, then the values. The dry run builds its step here too."""
    dynamic = has_dynamic_shapes(config, shapes, objective.varies_shapes)
    kept = kept or _kept(config, objective, shapes, topology.world.size)
    trained, frozen = objective.build(shapes, dynamic, topology.sequence)
    seat = None
    for network, weights in frozen:
        streamed = stream_blocks(network, config.parallel, kept.attention == 1) if config.streams else set()
        sharding = Sharding(network, config.parallel.zero_stage, topology.world, streamed=streamed)
        if any(each.base for each in trained.values()):  # the expert that begins loads its own
            seat = Seat(sharding)
        else:
            sharding.load(whole_reader(weights))
    step_of = partial(TrainStep, kept=kept, dynamic=dynamic, seat=seat, streams=config.streams)
    steps = {name: step_of(each, config.optimizer, config.parallel, topology.world) for name, each in trained.items()}
    if seat:
        objective.bring_in = lambda name: steps[name].take_seat()
    with doing("Loading the weights"):
        if found:
            checkpoint.load(found, steps)
        else:
            for step in steps.values():
                step.load({"weights": whole_reader(step.trained.start)})
    for name, step in steps.items():
        count = sum(member.size for bucket in step.sharding.buffers for member in bucket.members)
        log.info(
            "Training %s parameters of the %s, with %s shapes",
            f"{count:,}",
            f"{name}-noise expert" if step.trained.is_expert else name,
            "dynamic" if dynamic else "static",
        )
    return steps


def _batch_shapes(batcher: Batcher) -> list[BatchShape]:
    """Return every shape that the config allows, the fullest buckets first."""
    used = sorted(batcher.summary()["buckets"], key=lambda bucket: (bucket["num_frames"] == 1, -bucket["samples"]))
    shapes = [BatchShape(*(bucket[key] for key in ("batch_size", "num_frames", "height", "width"))) for bucket in used]
    shapes += [BatchShape(bucket.batch_size, *bucket.shape) for bucket in batcher.items.all if bucket.batch_size]
    return list(dict.fromkeys(shapes))


def _fullest_batches(batcher: Batcher, epoch: int = 0) -> list[BatchShape]:
    """Return the fullest batch of each bucket that this epoch fills."""
    return [
        BatchShape(min(each["batch_size"], each["samples"]), each["num_frames"], each["height"], each["width"])
        for each in batcher.summary(epoch)["buckets"]
    ]


def costliest_in_use(trainer: Trainer) -> BatchShape | None:
    """Return the batch of this epoch that needs the most memory, unless the first step will show that anyway."""
    config, shapes = trainer.config, _fullest_batches(trainer.batcher, trainer.progress.cursor.epoch)
    if len(shapes) < 2:
        return None
    if not _has_formula(config.runtime):
        return max(shapes, key=math.prod)
    memory, setup = trainer.objective.memory(shapes), Setup.of(config, trainer.topology.world.size)
    return max(shapes, key=lambda shape: memory.peak_gib(shape, setup))


def _last_step(run: RunConfig, batcher: Batcher, step: int, cursor: Cursor) -> int:
    if run.train_steps is not None:
        return run.train_steps
    epochs = run.epochs or 0
    if cursor.epoch < epochs:
        for update in batcher.updates(cursor):
            step += 1
            if update.next.epoch > cursor.epoch:
                break
    return step + sum(batcher.updates_in_epoch(epoch) for epoch in range(cursor.epoch + 1, epochs))


def _mention_unused_options(data: DataConfig) -> None:
    for name in ("batch_size", "num_frames"):
        is_read = any(each.image_size or each.has_listed_buckets for each in data.each_dataset())
        if not is_read and getattr(data, name) != type(data).model_fields[name].default:
            log.warning("%s has no effect: it belongs to image_size, and this run follows bucket_config.", name)


def _require_room_for_batches(batcher: Batcher) -> None:
    for shape in _fullest_batches(batcher):
        job, needed = f"A batch of {'x'.join(map(str, shape))}", _BYTES_OF_A_PIXEL * math.prod(shape)
        require_memory(job, needed, host_memory(), "the host", "Lower its size, its frames or its batch size.")


class Outline(NamedTuple):
    """All that is known of a run before any weights are loaded."""

    objective: Objective
    dataset: Dataset
    batcher: Batcher
    validation: Validation | None
    shapes: list[BatchShape]
    progress: Progress


def outline_run(config: TrainConfig, found: Checkpoint | None, topology: Topology, unvalidated: bool) -> Outline | None:
    """Read the table and check the settings, with no collective, so that a rank that fails can tell the others why.

    Return None if the run is complete.
    """
    dataset = open_training_set(config)
    group = topology.replicas * config.optimizer.gradient_accumulation_steps
    if topology.is_rank_zero and not config.data.use_recorded_table:  # or else `cache` has warned
        warn_of_caption_losses(dataset, config)
    _mention_unused_options(config.data)
    if config.parallel.offload_parameters and not config.streams:
        log.warning(
            "offload_parameters frees the card of trained weights between passes only. It does not lower a pass's "
            "peak, and it makes every step wait. It helps only where the encoders or the update need the most memory."
        )
    if config.streams and not transfers.are_possible():
        raise UserError("Offloading a LoRA's blocks needs MindSpore 2.10.", "Upgrade it, or use zero_stage 3 alone.")
    cost_model = FAMILIES[config.family].cost
    if found and found.record.get("cost_model") != cost_model.name:
        cost_model = DIVIDED_ATTENTION  # which ordered the epochs of every family at first
    batcher = Batcher(dataset, config.data, config.run.seed, group, cost_model)
    require_most_of_each_table(batcher.items)
    progress, resumed = Progress(), None
    if found:
        record = found.record
        progress = Progress(
            step=record["step"], cursor=Cursor(**record["cursor"]), skipped_in_a_row=record["skipped_in_a_row"]
        )
        if not resume.check_changes(found, config, dataset, group) and progress.cursor.index:
            progress.cursor = Cursor(progress.cursor.epoch + 1)
        progress.unvalidated, progress.start = unvalidated, record.get("start")
        resumed = found.resumed_config
        log.info("Resuming at step %d from %s", progress.step, found.path)
    log.info("%s", batcher.describe(progress.cursor.epoch))
    progress.last_step = _last_step(config.run, batcher, progress.step, progress.cursor)
    if progress.step >= progress.last_step and not unvalidated:
        log.info("The run has done its %d steps. Raise train_steps or epochs to go on.", progress.step)
        return None
    if found:
        resume.explain_extent(found, config.optimizer, topology.world.size, progress.last_step)

    if not (config.learns_from_prompts or config.data.cache_folder or in_old_files(config.data, "latent")):
        _require_room_for_batches(batcher)
    shapes = _batch_shapes(batcher)
    objective, validation = open_objective(config, resumed), None
    dataset = objective.with_companions(dataset, config.data)
    require_one_graph(config, shapes, topology.replicas, objective.varies_shapes)
    if found and not config.run.accept_changes and found.record.get("companions", {}) != dataset.companion_digests:
        raise UserError(
            f"This is not the run that wrote {found.path}: the table names other files beside its clips.",
            "Undo that, or continue anyway with --accept_changes True.",
        )
    if config.validation.val_csv_path:
        seed, fault = config.run.seed, caption_fault(config)
        validation = Validation(config.validation, config.data, seed, config.needs_captions, fault)
        validation.dataset = objective.with_companions(validation.dataset, validation.data)
    objective.check_settings(dataset, shapes)
    objective.store(dataset, topology.world)
    return Outline(objective, dataset, batcher, validation, shapes, progress)


def build_trainer(
    config: TrainConfig, outline: Outline, found: Checkpoint | None, topology: Topology, exchange: Exchange
) -> Trainer:
    """Check the encoders and load the weights, with no collective. Every rank must have filled its share of a cache."""
    objective, dataset, batcher, validation, shapes, progress = outline
    output = Path(str(config.run.output_path))
    objective.use_stored()
    if topology.is_rank_zero and not found:
        progress.start = objective.start_record()
    objective.check_inputs(dataset)
    if validation and config.needs_captions:
        objective.expect_held_out(validation.captions())
    steps = build_steps(config, objective, shapes, topology, found)
    if config.run.compile_cache:
        settings = config.model_dump(mode="json", exclude={"run"})
        settings["recipe"] = objective.record()  # it holds what was read from the weights' folder, such as a schedule
        for name, train_step in steps.items():
            train_step.keep_compiled(output / "compile_cache" / name, settings, exchange)
    if topology.is_rank_zero:
        with writing(output / "config.yaml"):
            write_text(output / "config.yaml", dump(config))
    return Trainer(
        config=config,
        output=output,
        objective=objective,
        steps=steps,
        dataset=dataset,
        batcher=batcher,
        validation=validation,
        topology=topology,
        exchange=exchange,
        progress=progress,
    )
