"""Puts a workload of `bench` through the dry run with an earlier revision's code, and then with this one's.

python tools/bench_release.py REVISION [WORKLOAD]

Both lists of kernels get today's estimate of time. The workload is 720p unless it is named.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend import dryrun
from mindone_opensora.commands.bench import WORKLOADS, in_the_dry_run, in_words, kernel_figures

# Run by the earlier code, whose commands may lie in `jobs`.
_THEIR_STEP = """
import importlib, json, pathlib, sys
sys.path.insert(0, sys.argv[1])
package = "jobs" if pathlib.Path(sys.argv[1], "mindone_opensora/jobs").exists() else "commands"
bench, dry_run = (importlib.import_module(f"mindone_opensora.{package}.{name}") for name in ("bench", "dry_run"))
workload = bench.WORKLOADS[sys.argv[2]]
request = {"config": workload.config().model_dump(mode="json"), "shapes": [workload.shape], "ranks": workload.ranks}
dry_run._simulate(request | {"with_vae": False, "sampling": None})
"""


def earlier(revision: str, name: str) -> dict:
    ranks = WORKLOADS[name].ranks
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.check_output(["git", "archive", revision], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        with dryrun.simulated_process(["-c", _THEIR_STEP, code, name], ranks, trace=True) as folder:
            peak = json.loads((folder / "report.json").read_text())["peaks_gib"][0]
            kernels, launches = dryrun.launched_kernels(folder).total(), dryrun.traced_launches(folder)
    return {"peak_gib": peak, "kernels": kernels} | kernel_figures(launches, ranks)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    revision, name = (*sys.argv[1:], "720p")[:2]
    before = earlier(revision, name)
    print(f"{revision}: {in_words(before)}", flush=True)
    now = in_the_dry_run(WORKLOADS[name])
    print(f"this code: {in_words(now)}")
    print(f"The estimated time is {now['estimated_seconds'] / before['estimated_seconds']:.4f} of the earlier one.")
