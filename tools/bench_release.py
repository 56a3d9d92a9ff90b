"""Puts workloads of `bench` through the dry run with an earlier revision's code, and then with this one's.

python tools/bench_release.py REVISION [WORKLOAD ...]

Both lists of kernels get today's estimate of time. The workload is 720p unless any is named. Of a family's workloads,
each side takes its own shipped config, and chooses by itself what to recompute. The revision is 081169c or later.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend import dryrun
from mindone_opensora.commands.bench import WORKLOADS, families_benchmarks, in_the_dry_run, in_words, kernel_figures
from mindone_opensora.commands.dry_run import Report
from mindone_opensora.commands.extrapolation import Blocks, estimated, full_size, measure_benchmark
from mindone_opensora.config.benchmarks import Benchmark
from mindone_opensora.planning.setup import Kept

# The earlier code runs these, with its folder and a request as arguments.
_THEIR_IMPORTS = """
import json, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/tools"]
from bench_memory import sizes_only
from mindone_opensora.commands import bench, dry_run
from mindone_opensora.planning import memory, setup
builder, asked = sys.modules[dry_run.build_steps.__module__], json.loads(sys.argv[2])
"""
_THEIR_CHOICE = """
config = sizes_only(asked["config"], **asked["settings"])
objective = (getattr(dry_run, "open_recipe", None) or dry_run.open_objective)(config)
shapes = [shape for _, sizes in config.data.batch_shapes() for shape in sizes]
chosen, cap = setup.Setup.of(config, asked["ranks"]), float((config.runtime.max_device_memory or "55GB")[:-2])
print(json.dumps(memory.choose_kept(config, objective.memory(shapes), shapes, chosen, cap)))
"""
_THEIR_STEP = """
if "workload" in asked:
    config = bench.WORKLOADS[asked["workload"]].config()
else:
    config, builder._kept = sizes_only(asked["config"], **asked["settings"]), lambda *_: setup.Kept(*asked["kept"])
request = {"config": config.model_dump(mode="json"), "shapes": [asked["shape"]], "ranks": asked["ranks"]}
dry_run._simulate(request | {"with_vae": False, "sampling": asked.get("sampling"), "kept": None})
"""


def their_step(code: str, asked: dict[str, Any]) -> Report:
    arguments = ["-c", _THEIR_IMPORTS + _THEIR_STEP, code, json.dumps(asked)]
    with dryrun.simulated_process(arguments, asked["ranks"], trace=True) as folder:
        kernels, launches = dryrun.launched_kernels(folder), dryrun.traced_launches(folder)
        figures = json.loads((folder / "report.json").read_text())
        return Report(dict(kernels), dryrun.launched_collectives(folder), launches, **figures)


def their_workload(code: str, name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]
    report = their_step(code, {"workload": name, "shape": workload.shape, "ranks": workload.ranks})
    figures = {"peak_gib": report.peak_gib, "kernels": sum(report.kernels.values())}
    return figures | kernel_figures(report.launches, workload.ranks)


def their_benchmark(code: str, benchmark: Benchmark) -> dict[str, Any]:
    full, asked = full_size(benchmark), benchmark._asdict()
    if benchmark.sampling is None:
        chosen = subprocess.check_output(
            [sys.executable, "-c", _THEIR_IMPORTS + _THEIR_CHOICE, code, json.dumps(asked)]
        )
        full = full._replace(blocks=Blocks.of(sum(full.blocks), Kept(*json.loads(chosen.splitlines()[-1]))))

    def run(blocks: Blocks) -> Report:
        settings = full.settings | {"transformer": {"num_layers": sum(blocks)}}
        return their_step(code, asked | {"settings": settings, "kept": blocks.kept()})

    return estimated(benchmark, full, run)


def compare(revision: str, code: str, name: str) -> None:
    benchmark = families_benchmarks().get(name)
    before = their_benchmark(code, benchmark) if benchmark else their_workload(code, name)
    print(f"{name}, {revision}: {in_words(before)}", flush=True)
    now = measure_benchmark(benchmark) if benchmark else in_the_dry_run(WORKLOADS[name])
    print(f"{name}, this code: {in_words(now)}")
    share = now["estimated_seconds"] / before["estimated_seconds"]
    print(f"The estimated time is {share:.4f} of the earlier one.", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", sys.argv[1]], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for each in sys.argv[2:] or ["720p"]:
            compare(sys.argv[1], folder, each)
