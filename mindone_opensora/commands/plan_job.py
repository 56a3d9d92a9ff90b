"""The part of `plan` that reads the table: the job's length, its files and its hours."""

import math
from collections import Counter
from typing import Any

from mindone_opensora.base.host import GIB
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Batcher, describe_shares
from mindone_opensora.data.cache.keys import distinct_captions
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.windows import Shape
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.planning.setup import Setup

_CHARACTERS_IN_A_TOKEN = 4


def _views(items: Items) -> Counter[Shape]:
    """Count the views that `cache` would store."""
    views: Counter[Shape] = Counter()
    for clip, count, _ in items.alike():
        for shape, _ in items.windows(clip):
            views[shape] += count
    return views


def _cache_bytes(model: DiffusionModel, items: Items, has_latents: bool) -> int:
    space, most = model.vae.space, model.architecture.model_max_length
    size, of_a_float = 0, 2 if items.config.cache_dtype == "half" else 4
    for shape, count in _views(items).items() if has_latents else ():
        moments = of_a_float * 2 * space.channels * math.prod(space.latent_size(*shape))  # the mean and the deviation
        given = sum(each.encoded_bytes(BatchShape(1, *shape), of_a_float) for each in model.conditions)
        size += count * (moments + given)
    captions = distinct_captions(items)
    if model.text.settings.get("attends_to_padding"):
        tokens = most * len(captions)
    else:
        tokens = sum(
            min(len(caption.encode(errors="replace")) // _CHARACTERS_IN_A_TOKEN + 1, most) for caption in captions
        )
    return size + of_a_float * tokens * model.architecture.caption_channels


def _epoch_seconds(summary: dict[str, Any], times: DenoiserTime, setup: Setup, replicas: int) -> float:
    seconds = 0.0
    for bucket in summary["buckets"]:
        size = (bucket["num_frames"], bucket["height"], bucket["width"])
        fewer, fuller = divmod(bucket["samples"], bucket["batches"])  # the last batches are not full
        for samples, batches in ((fewer, bucket["batches"] - fuller), (fewer + 1, fuller)):
            seconds += batches * times.batch_seconds(BatchShape(max(samples, 1), *size), setup)
    return seconds / replicas + summary["updates"] * times.update_seconds(setup)


def job_report(
    config: TrainConfig, dataset: Dataset, setup: Setup, parameters: tuple[int, int], times: DenoiserTime | None
) -> dict[str, Any]:
    """`parameters` are those that a checkpoint holds, and the trained ones among them."""
    data, run = config.data, config.run
    replicas = setup.cards // config.parallel.sequence_parallel_shards
    group = replicas * config.optimizer.gradient_accumulation_steps
    batcher = Batcher(dataset, data, run.seed, group, FAMILIES[config.family].cost)
    summary, (stored, trained) = batcher.summary(), parameters
    steps = run.train_steps or (run.epochs or 1) * summary["updates"]
    if isinstance(config, DiffusionConfig) and config.model.side() == "both":
        stored, trained = 2 * stored, 2 * trained
    checkpoint = 4 * ((1 + config.optimizer.use_ema) * stored + 2 * trained)
    kept = min(run.ckpt_max_keep, math.ceil(steps / run.ckpt_save_steps) if run.ckpt_save_steps else run.ckpt_max_keep)
    kept += bool(config.validation.val_csv_path)  # the best
    report = {
        "clips": len(dataset) + len(dataset.rejected),
        "samples_per_epoch": summary["samples"],
        "dropped": {
            why: count for why, count in (summary["dropped"] | {"unusable": summary["unusable"]}).items() if count
        },
        "steps_per_epoch": summary["updates"],
        "steps": steps,
        "checkpoint_bytes": checkpoint,
        "checkpoints_kept": kept,
        **({"datasets": summary["datasets"]} if data.datasets else {}),
    }
    if isinstance(config, DiffusionConfig) and config.trains_lora:
        report["older_lora_bytes"] = checkpoint - 8 * trained
        report["lora_file_bytes"] = 2 * stored // (times.passes.adapter_sets if times else 1)
    if times:
        hours = steps / summary["updates"] * _epoch_seconds(summary, times, setup, replicas) / 3600
        report["estimated_cache_bytes"] = _cache_bytes(times.model, batcher.items, not config.learns_from_prompts)
        report |= {"estimated_hours": hours, "estimated_card_hours": hours * setup.cards}
    return report


def shown_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def print_downloads(downloads: list[dict[str, Any]]) -> None:
    if downloads:
        print("\nThe job needs these from a hub. `download` fetches them ahead of time.")
    for each in downloads:
        size = "size unknown, as the hub does not tell it" if each["bytes"] is None else shown_size(each["bytes"])
        print(f"  {each['option']}: {each['source']} ({size}{', here already' if each['is_present'] else ''})")


def print_job(job: dict[str, Any]) -> None:
    epoch, size, kept = job["steps_per_epoch"], job["checkpoint_bytes"], job["checkpoints_kept"]
    print(f"\nAn epoch has {job['samples_per_epoch']:,} samples of {job['clips']:,} clips, in {epoch:,} step(s).")
    for line in describe_shares(job.get("datasets", [])):
        print(line)
    for reason, count in job["dropped"].items():
        print(f"Dropped {count:,}: {reason}.")
    print(f"The job has {job['steps']:,} step(s), which is {job['steps'] / epoch:,.1f} epoch(s).")
    room = shown_size((kept + 1) * size)
    print(f"A checkpoint takes {shown_size(size)}. Up to {kept} are kept while another is saved, which takes {room}.")
    if "older_lora_bytes" in job:
        print(f"Each older LoRA stays without its optimizer state, and takes {shown_size(job['older_lora_bytes'])}.")
        print(f"Each save also leaves {shown_size(job['lora_file_bytes'])} in loras/.")
    if "estimated_hours" in job:
        print(f"A cache would take an estimated {shown_size(job['estimated_cache_bytes'])}.")
        hours = f"{job['estimated_hours']:,.2f} hours, or {job['estimated_card_hours']:,.2f} card-hours"
        print(f"Training takes an estimated {hours}. That leaves out compiling, caching, validation and saving.")
