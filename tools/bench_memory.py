"""The peak memory of a full-size CogVideoX or Wan in the Ascend dry run, beside `plan`'s formula.

python tools/bench_memory.py CONFIG[:option=value ...] ...

Besides a config's options there are `cards` [8], `size` (as in 81x480x832; by default the costliest bucket) and
`sample=True`, which denoises one video instead of training. The whole network would not fit the host, so the dry run
takes two depths, and the straight line through them gives the full one. That holds where all blocks keep the
same: with `use_recompute=full`, or where `plan` says that attention's output is kept in all of them.
"""

import os
import sys

import numpy as np

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend.card import cap_gib
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.planning.memory import choose_kept
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.objectives.objective import open_objective

DEPTHS = (2, 3)


def measure(row: str) -> None:
    name, *options = row.split(":")
    changes: dict[str, object] = dict(option.split("=") for option in options)
    cards, size, samples = int(str(changes.pop("cards", 8))), changes.pop("size", None), changes.pop("sample", False)
    if size:
        frames, *sides = map(int, str(size).split("x"))
        changes |= {"num_frames": frames, "image_size": sides}
    full = sizes_only(name, **changes)
    objective, shapes = open_objective(full), [shape for _, sizes in full.data.batch_shapes() for shape in sizes]
    memory, setup = objective.memory(shapes), Setup.of(full, cards)
    setup = setup.keeping(choose_kept(full, memory, shapes, setup, cap_gib(full.runtime)))
    shape: BatchShape = max(shapes, key=lambda each: memory.peak_gib(each, setup))
    run = [shape] if len(shapes) == 1 or samples else [shapes[0], shape]  # several shapes make the graph dynamic
    configs = [sizes_only(name, transformer={"num_layers": depth}, **changes) for depth in DEPTHS]
    peaks = [dry_run(config, run, cards, sampling={} if samples else None).peak_gib for config in configs]
    line = np.polyval(np.polyfit(DEPTHS, peaks, 1), objective.model.architecture.num_layers)
    planned = memory.sampling_gib(shape) if samples else memory.peak_gib(shape, setup)
    print(f"{row}: {peaks[0]:.2f} and {peaks[1]:.2f} GiB, so {line:.1f}; plan says {planned or 0:.1f}", flush=True)


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        measure(argument)
