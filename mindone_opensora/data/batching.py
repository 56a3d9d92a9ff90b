"""The order of an epoch: one plan for all ranks, a pure function of the sizes, the seed and the epoch."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.buckets import DROP_REASONS, group_rows
from mindone_opensora.data.costs import DIVIDED_ATTENTION, CostModel
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.items import ANY_START, Drawn, Items
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import Shape

_COST_JITTER = 0.015  # buckets whose costs are closer than this get mixed
_BUCKET, _START, _SIZE = range(3)


class Cursor(NamedTuple):
    """Where a run continues. `group` is the update size that the epoch was ordered for; 0 before it begins."""

    epoch: int = 0
    index: int = 0  # type: ignore[assignment]
    group: int = 0


class MicroBatch(NamedTuple):
    """(epoch, index) is unique in a run and seeds every draw."""

    epoch: int
    index: int  # type: ignore[assignment]
    bucket: Shape
    clips: tuple[int, ...]
    starts: tuple[int, ...] = ()  # of their windows, if any is fixed

    def start_of(self, slot: int) -> int:
        return self.starts[slot] if self.starts else ANY_START


class Update(NamedTuple):
    micro_batches: tuple[MicroBatch, ...]
    next: Cursor


class _Epoch(NamedTuple):
    drawn: Drawn
    order: np.ndarray  # positions in it, shuffled and then gathered by bucket
    batches: np.ndarray  # [batches, 3]: a bucket, and a start and a size in `order`


def _windows(plan: _Epoch, at: int, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    items = plan.order[at : at + size]
    starts = plan.drawn.starts[items].tolist()
    return tuple(plan.drawn.clips[items].tolist()), tuple(starts) if max(starts) != ANY_START else ()


def describe_shares(datasets: list[dict]) -> list[str]:
    """Return the lines of a table, for the `datasets` of a summary."""
    line = "{:>9}  {:>9}  {:>6}  {}".format
    rows = [
        line(each["clips"], each["samples"], f"{each['share']:.0%}", printable(each["path"]))
        + " (regularisation)" * each["is_regularisation"]
        for each in datasets
    ]
    return [line("clips", "samples", "share", "dataset"), *rows] if rows else []


class Batcher:
    """`group` is the number of micro-batches in an update: data-parallel ranks times accumulation steps."""

    def __init__(
        self, dataset: Dataset, config: DataConfig, seed: int, group: int, cost_model: CostModel = DIVIDED_ATTENTION
    ) -> None:
        self.dataset, self.config, self.seed, self.group, self.cost_model = dataset, config, seed, group, cost_model
        self.items = Items(dataset, config)
        self._costs = np.array([cost_model.cost(bucket.shape) for bucket in self.items.all], float)
        self._latest: dict[tuple[int, int], _Epoch] = {}
        self._epoch(0, group)  # an empty plan stops here, before any model loads

    def updates(self, cursor: Cursor) -> Iterator[Update]:
        """Every update from the cursor on, without end."""
        epoch, index, ordered_for = cursor
        while True:
            ordered_for = ordered_for or self.group
            plan = self._epoch(epoch, ordered_for)
            for start in range(index, len(plan.batches), self.group):
                end = start + self.group
                # Only an epoch that was ordered for another group can end in a part of an update.
                batches = self._fill_up(plan.batches[start:end], self.group).tolist()
                micro_batches = tuple(
                    MicroBatch(epoch, place, self.items.all[bucket].shape, *_windows(plan, at, size))
                    for place, (bucket, at, size) in enumerate(batches, start)
                )
                after = Cursor(epoch, end, ordered_for) if end < len(plan.batches) else Cursor(epoch + 1)
                yield Update(micro_batches, after)
            epoch, index, ordered_for = Cursor(epoch + 1)

    def updates_in_epoch(self, epoch: int) -> int:
        return len(self._epoch(epoch, self.group).batches) // self.group

    def _epoch(self, epoch: int, group: int) -> _Epoch:
        plan = self._latest.get((epoch, group))
        if plan is None:
            plan = self._make_epoch(epoch, group)
            self._latest = {(epoch, group): plan}
        return plan

    def _make_epoch(self, epoch: int, group: int) -> _Epoch:
        rng = generator(self.seed, "order", epoch)
        drawn = self.items.draw(self.seed, epoch)
        items, batches, offset = [], [], 0
        for bucket, members in group_rows(drawn.buckets):
            if bucket < 0:
                continue
            size = self.items.all[bucket].batch_size
            count = len(members) - (len(members) % size if self.config.drop_remainder else 0)
            starts = np.arange(0, count, size)
            batches.append(
                np.stack([np.full_like(starts, bucket), offset + starts, np.minimum(size, count - starts)], 1)
            )
            items.append(rng.permutation(members)[:count])
            offset += count
        if not offset:
            reasons = "; ".join(f"{count} {reason}" for reason, count in self._dropped(drawn.buckets, 0).items())
            raise UserError(
                f"There is nothing to train on. Of {len(self.dataset)} usable clips: {reasons or 'none is left'}.",
                "`scan TABLE -c CONFIG` shows the clips and their buckets.",
            )
        filled = self._fill_up(rng.permutation(np.concatenate(batches)), group)
        # An update lasts as long as its costliest batch, so neighbours in cost share one.
        jittered = self._costs[filled[:, _BUCKET]] * filled[:, _SIZE] * (1 + _COST_JITTER * rng.random(len(filled)))
        updates = np.argsort(jittered, kind="stable").reshape(-1, group)
        order = rng.permuted(rng.permutation(updates), axis=1).ravel()
        return _Epoch(drawn, np.concatenate(items), filled[order])

    def _fill_up(self, batches: np.ndarray, group: int) -> np.ndarray:
        """Reach a multiple of `group` by halving the costliest batches or, where none may be halved, by repeating."""
        total = len(batches) + -len(batches) % group
        if total == len(batches):
            return batches
        if not self.config.drop_remainder:
            costs = np.where(batches[:, _SIZE] > 1, self._costs[batches[:, _BUCKET]] * batches[:, _SIZE], 0.0)
            costliest = np.argsort(-costs, kind="stable")[:group]

            def ranked(bucket: int, start: int, size: int) -> tuple[float, int, int, int]:
                return -self._costs[bucket] * size if size > 1 else 0.0, bucket, start, size

            heap = sorted(ranked(*batch) for batch in batches[costliest].tolist())
            for _ in range(total - len(batches)):
                _, bucket, start, size = heap[0]
                if size > 1:
                    heapq.heapreplace(heap, ranked(bucket, start, size // 2))
                    heapq.heappush(heap, ranked(bucket, start + size // 2, size - size // 2))
            batches = np.concatenate([np.delete(batches, costliest, axis=0), [batch[1:] for batch in heap]])
        return batches[np.arange(total) % len(batches)]

    def _dropped(self, assigned: np.ndarray, used: int) -> dict[str, int]:
        counts = {reason: int((assigned == code).sum()) for code, reason in DROP_REASONS.items()}
        counts["in no full batch (lower the batch size, or turn drop_remainder off)"] = (
            int((assigned >= 0).sum()) - used
        )
        return {reason: count for reason, count in counts.items() if count}

    def summary(self, epoch: int = 0) -> dict:
        """What `describe` says, as JSON."""
        plan = self._epoch(epoch, self.group)
        buckets = []
        for number, rows in group_rows(plan.batches[:, _BUCKET]):
            name, (frames, height, width), batch_size = self.items.all[number]
            buckets.append(
                {"resolution": name, "num_frames": frames, "height": height, "width": width, "batch_size": batch_size}
                | {"samples": int(plan.batches[rows, _SIZE].sum()), "batches": len(rows)}
            )
        return {
            "buckets": buckets,
            "samples": len(plan.order),
            "repeated": int(plan.batches[:, _SIZE].sum()) - len(plan.order),
            "updates": self.updates_in_epoch(epoch),
            "dropped": self._dropped(plan.drawn.buckets, len(plan.order)),
            "unusable": len(self.dataset.rejected),
            **({"datasets": self._shares(plan)} if self.config.datasets else {}),
        }

    def _shares(self, plan: _Epoch) -> list[dict]:
        by_clip = np.bincount(plan.drawn.clips[plan.order], minlength=len(self.dataset))
        counts = [int(by_clip[part.clips.start : part.clips.stop].sum()) for part in self.dataset.parts]
        return [
            {"path": part.config.csv_path, "is_regularisation": part.config.is_regularisation}
            | {"clips": len(part.clips), "samples": count, "share": count / len(plan.order)}
            for part, count in zip(self.dataset.parts, counts, strict=True)
        ]

    def describe(self, epoch: int = 0) -> str:
        summary = self.summary(epoch)
        line = "{:>10}  {:>6}  {:>6}  {:>6}  {:>10}  {:>9}  {:>9}".format
        lines = [line("resolution", "frames", "height", "width", "batch size", "samples", "batches")]
        lines += [line(*bucket.values()) for bucket in summary["buckets"]]
        lines += describe_shares(summary.get("datasets", []))
        lines.append(
            f"Epoch {epoch}: {summary['samples']} samples in {summary['updates']} updates of {self.group} "
            f"{'batches' if self.group > 1 else 'batch'}; {summary['repeated']} repeated to fill the last update."
        )
        dropped = summary["dropped"] | {"unusable": summary["unusable"]}
        return "\n".join(lines + [f"Dropped {count}: {reason}." for reason, count in dropped.items() if count])
