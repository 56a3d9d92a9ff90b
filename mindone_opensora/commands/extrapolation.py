"""The figures of a network that is too large for the host, from dry runs of a few of its blocks."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mindone_opensora.backend.card import cap_gib
from mindone_opensora.commands.dry_run import Report, dry_run
from mindone_opensora.config.benchmarks import Benchmark, sizes_only
from mindone_opensora.planning.card_model import CardModel, seconds_by_kind
from mindone_opensora.planning.memory import choose_kept
from mindone_opensora.planning.seconds import Link
from mindone_opensora.planning.setup import NOTHING, Kept, Setup
from mindone_opensora.training.build import has_dynamic_shapes
from mindone_opensora.training.objectives.denoising import Denoising

_PEAK = "peak_gib"


class Blocks(NamedTuple):
    """How many of each kind a network has, in the order in which it has them."""

    recomputed: int
    keeping_attention: int
    whole: int

    @classmethod
    def of(cls, depth: int, kept: Kept) -> "Blocks":
        if kept.feed_forward:
            raise ValueError("Blocks that keep the feed-forward's output are not extrapolated.")
        whole = round(kept.whole * depth)
        keeping = round(kept.attention * (depth - whole))
        return cls(depth - whole - keeping, keeping, whole)

    def kept(self) -> Kept:
        return Kept(attention=self.keeping_attention / max(sum(self) - self.whole, 1), whole=self.whole / sum(self))


class FullSize(NamedTuple):
    blocks: Blocks
    settings: dict[str, Any]  # with which one bucket is trained as it is among all of the config's
    shards: int
    link: Link  # by `plan`'s formula, since the dry run makes no copies


def full_size(benchmark: Benchmark) -> FullSize:
    config = sizes_only(benchmark.config, **benchmark.settings)
    objective, shapes = Denoising(config), [shape for _, sizes in config.data.batch_shapes() for shape in sizes]
    memory, setup, kept, settings = objective.memory(shapes), Setup.of(config, benchmark.ranks), NOTHING, {}
    if benchmark.sampling is None:
        kept = choose_kept(config, memory, shapes, setup, cap_gib(config.runtime))
        settings = {"dynamic_shapes": has_dynamic_shapes(config, shapes)}
    depth = objective.model.activations(benchmark.shape, 1, objective.lora).blocks
    link = objective.times(memory, CardModel(), False).link(benchmark.shape, setup.keeping(kept))
    return FullSize(Blocks.of(depth, kept), {**benchmark.settings, **settings}, setup.sequence_parallel_shards, link)


def extrapolated(full: Blocks, measure: Callable[[Blocks], Mapping[str, float]]) -> dict[str, float]:
    """Measure a few blocks, and then one more of each kind. The first block and the last are unlike the others."""
    opening = next(place for place, count in enumerate(full) if count)
    few = Blocks(*(min(count, 1 + (place == opening)) for place, count in enumerate(full)))
    first = Counter(measure(few))
    total = first.copy()
    for kind, count in full._asdict().items():
        if missing := count - getattr(few, kind):
            more = Counter(measure(few._replace(**{kind: getattr(few, kind) + 1})))
            total.update({name: missing * (more[name] - first[name]) for name in first.keys() | more.keys()})
    return dict(total)


def estimated(benchmark: Benchmark, full: FullSize, run: Callable[[Blocks], Report]) -> dict[str, Any]:
    band_share = 1 - (benchmark.sampling or {}).get("sparsity", 0)

    def measure(blocks: Blocks) -> dict[str, float]:
        report = run(blocks)
        seconds = seconds_by_kind(report.launches, CardModel(), benchmark.ranks, full.shards, band_share)
        return seconds | {_PEAK: report.peak_gib}

    seconds = extrapolated(full.blocks, measure) | {"waiting for the link": full.link.waited}
    peak, costliest = seconds.pop(_PEAK), sorted(seconds, key=seconds.__getitem__, reverse=True)[:10]
    return {
        "extrapolated_to_blocks": sum(full.blocks),
        _PEAK: peak,
        "estimated_seconds": sum(seconds.values()),
        **({"estimated_link_seconds": full.link.busy} if full.link.busy else {}),
        "estimated_seconds_by_kind": {kind: round(seconds[kind], 3) for kind in costliest},
    }


def measure_benchmark(benchmark: Benchmark) -> dict[str, Any]:
    full, sampling = full_size(benchmark), None if benchmark.sampling is None else dict(benchmark.sampling)

    def run(blocks: Blocks) -> Report:
        config = sizes_only(benchmark.config, transformer={"num_layers": sum(blocks)}, **full.settings)
        return dry_run(config, [benchmark.shape], benchmark.ranks, False, sampling, True, blocks.kept())

    return estimated(benchmark, full, run)
