"""`scan`: decodes every file of the tables, and shows what training would make of them."""

import json
import logging
import sys
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Batcher
from mindone_opensora.data.columns import UNDIRECTED, USUAL
from mindone_opensora.data.controls import inspect_controls
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import file_remarks, inspect_table, joined, usable_clips, with_caption_faults
from mindone_opensora.data.items import Items
from mindone_opensora.data.loss_masks import inspect_loss_masks
from mindone_opensora.data.losses import (
    REMEDY,
    caption_fault,
    caption_losses,
    footage_share,
    require_most_of_each_table,
)
from mindone_opensora.data.table import read_table
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import has_fixed_windows

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class _Findings(NamedTuple):
    usable: Dataset
    clips: list[Json]  # one for each row
    lines: list[str]
    misfits: int


def _plan(dataset: Dataset, training: TrainConfig, usable: list[Json], misfits: int) -> tuple[Json, list[str]]:
    """Return what training would make of the clips, as JSON and as lines, and add their windows to `usable`."""
    config = training.data
    batcher = Batcher(dataset, config, training.run.seed, group=1)
    is_cached = bool(config.cache_folder)
    share, cached_share = (footage_share(batcher.items, cached) for cached in (is_cached, True))
    plan, lines = batcher.summary() | {"footage_share": share}, [batcher.describe()]
    with_cache = f", or {cached_share:.0%} with a cache" if training.needs_captions and cached_share < share else ""
    lines.append(f"Training uses {share:.0%} of the usable footage{with_cache}.")
    _add_windows(usable, batcher.items)
    try:
        require_most_of_each_table(batcher.items)
        config.batch_shapes()  # which refuses a length that the buckets lack
        if misfits:
            raise UserError(f"The files beside {misfits} clip(s) do not fit them.", "Correct or remove those rows.")
    except UserError as error:
        plan["refusal"] = str(error)
        lines.append(f"`train` would stop: {error}")
    return plan, lines


def _add_windows(usable: list[Json], items: Items) -> None:
    for part in items.parts:
        for clip in part.clips if has_fixed_windows(part.config) else ():
            usable[clip]["windows"] = [
                {"start": start, "num_frames": frames, "height": height, "width": width}
                for (frames, height, width), start in items.windows(clip)
            ]


def _misfits(dataset: Dataset, config: DataConfig) -> dict[int, str]:
    """Return, by row, why a clip's control, mask, references or loss mask cannot be used."""
    files = [*inspect_controls(dataset, config).values(), *filter(None, [inspect_loss_masks(dataset, config)])]
    causes: dict[int, list[str]] = {}
    for clip, cause in (fault for each in files for fault in each.faults.items()):
        causes.setdefault(int(dataset.rows[clip]), []).append(cause)
    return {row: "; ".join(own) for row, own in causes.items()}


def _scan_table(config: DataConfig, training: TrainConfig) -> _Findings:
    table = read_table(config, need_captions=config.caption_column is not None)
    if table.names and not table.has_captions:
        logger.warning("The table has no captions (a `text` or `caption` column), so it can only train a VAE.")
    sizes, reasons = inspect_table(table, config, table.has_captions and not config.text_embed_folder, every_frame=True)
    reasons = with_caption_faults(table, reasons, caption_fault(training))
    misfits = _misfits(usable_clips(table, sizes, reasons), config) if training.needs_captions else {}
    reasons = dict(sorted((reasons | misfits).items()))
    lines = [f"{printable(table.label(row)) or f'Row {row + 1}'}: {printable(why)}." for row, why in reasons.items()]
    usable = [row for row in range(len(table.names)) if row not in reasons]
    remarks = {} if config.vae_latent_folder else file_remarks(table, usable, config)
    losses = {row: loss for row, loss in caption_losses(table.captions, training).items() if row not in reasons}
    for row, loss in losses.items():
        remarks[row] = [*remarks.get(row, ()), f"its caption is not read whole: {loss}"]
    lines += [f"{printable(table.label(row))}: {printable('; '.join(remarks[row]))}." for row in sorted(remarks)]
    but = f", but the captions of {len(losses)} are not read whole. {REMEDY}" if losses else "."
    lines.append(f"{len(usable)} of {len(table.names)} clips are usable{but}")

    misstated = ((table.sizes != sizes) & (table.sizes > 0) & (sizes > 0)).any(axis=1).nonzero()[0]
    for row in misstated:
        found, stated = ("x".join(str(side or "?") for side in size[row]) for size in (sizes, table.sizes))
        lines.append(f"{printable(table.label(row))} is {found} (frames x height x width); the table says {stated}.")
    if len(misstated):
        lines.append("Training believes a row that gives all three sizes, unless filter_data is set.")

    keys = ("further_captions", "num_repeats", "weight", "loss_mask")
    clips = [
        {"path": name, "usable": row not in reasons}
        | dict(zip(("num_frames", "height", "width"), (side or None for side in sizes[row].tolist()), strict=True))
        | {"caption": table.captions[row], "reason": reasons.get(row)}
        | ({"range": str(table.cuts[row])} if row in table.cuts else {})
        | ({"remarks": remarks[row]} if row in remarks else {})
        | {key: own for key, own in table.directions.get(row, UNDIRECTED)._asdict().items() if own}
        | {key: own for key, own, usual in zip(keys, table.details.get(row, USUAL), USUAL, strict=True) if own != usual}
        for row, name in enumerate(table.names)
    ]
    return _Findings(usable_clips(table, sizes, reasons), clips, lines, len(misfits))


def scan(training: TrainConfig, *, with_buckets: bool, as_json: bool) -> None:
    """Bad files and an empty plan are findings. Only a table that cannot be read is an error."""
    config, datasets, lines, misfits = training.data, [], [], 0
    clips: list[Json] = []
    for number, own in enumerate(config.each_dataset(), 1):
        found = _scan_table(own, training)
        datasets.append(found.usable)
        misfits += found.misfits
        clips += [clip | {"dataset": number} for clip in found.clips] if config.datasets else found.clips
        lines += [f"Dataset {number}, {printable(str(own.csv_path))}:"] * bool(config.datasets) + found.lines
    report: Json = {"clips": clips}
    if with_buckets:
        try:
            usable = [clip for clip in clips if clip["usable"]]
            report["plan"], described = _plan(joined(datasets, config), training, usable, misfits)
            lines += ["", *described]
        except UserError as error:
            report["plan"] = {"error": error.message}
            lines += ["", error.message]
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
