"""`scan`: decodes every file of a table, and shows what training would make of them."""

import json
import logging
import sys
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Batcher
from mindone_opensora.data.dataset import Dataset, file_remarks, inspect_table, usable_clips, with_caption_faults
from mindone_opensora.data.losses import REMEDY, caption_fault, caption_losses, footage_share, require_most_of_the_table
from mindone_opensora.data.table import read_table
from mindone_opensora.data.text_files import printable

logger = logging.getLogger(__name__)


def _plan(dataset: Dataset, training: TrainConfig) -> tuple[dict[str, Any], list[str]]:
    """Return what training would make of the clips, as JSON and as lines."""
    config = training.data
    batcher = Batcher(dataset, config, training.run.seed, group=1)
    is_cached = bool(config.cache_folder)
    share, cached_share = (footage_share(dataset, batcher.buckets, cached) for cached in (is_cached, True))
    plan, lines = batcher.summary() | {"footage_share": share}, [batcher.describe()]
    with_cache = f", or {cached_share:.0%} with a cache" if training.needs_captions and cached_share < share else ""
    lines.append(f"Training uses {share:.0%} of the usable footage{with_cache}.")
    try:
        require_most_of_the_table(dataset, batcher.buckets)
    except UserError as error:
        plan["refusal"] = str(error)
        lines.append(f"`train` would stop: {error}")
    return plan, lines


def scan(training: TrainConfig, *, with_buckets: bool, as_json: bool) -> None:
    """Bad files and an empty plan are findings. Only a table that cannot be read is an error."""
    config = training.data
    table = read_table(config, need_captions=config.caption_column is not None)
    if table.names and not table.has_captions:
        logger.warning("The table has no captions (a `text` or `caption` column), so it can only train a VAE.")
    sizes, reasons = inspect_table(table, config, table.has_captions and not config.text_embed_folder, every_frame=True)
    reasons = with_caption_faults(table, reasons, caption_fault(training))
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

    report: dict[str, Any] = {}
    if with_buckets:
        try:
            report["plan"], described = _plan(usable_clips(table, sizes, reasons), training)
            lines += ["", *described]
        except UserError as error:
            report["plan"] = {"error": error.message}
            lines += ["", error.message]
    if not as_json:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
        return
    clips = [
        {"path": name, "usable": row not in reasons}
        | dict(zip(("num_frames", "height", "width"), (side or None for side in sizes[row].tolist()), strict=True))
        | {"caption": table.captions[row], "reason": reasons.get(row)}
        | ({"range": str(table.cuts[row])} if row in table.cuts else {})
        | ({"remarks": remarks[row]} if row in remarks else {})
        for row, name in enumerate(table.names)
    ]
    print(json.dumps({"clips": clips} | report, indent=1))
