"""The memory and time of `report`, and of a resumed job's rewriting of its log, on made-up logs of 64 ranks.

python tools/bench_report.py REVISION [LINES ...]

Each runs with the earlier revision's code and then with this one's. The logs have 100,000 and 1,000,000 lines, unless
other counts are named.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RANKS, STRAGGLER = 64, 37
PROGRAMS = {
    "report": "from mindone_opensora.cli.main import main; sys.exit(main(['report', sys.argv[1]]))",
    "resuming": "from mindone_opensora.training.metrics import Metrics; Metrics(Path(sys.argv[1]), 10**9, 10**9)",
}


def write_log(path: Path, lines: int) -> None:
    """One rank becomes slow for the last third."""
    rng = random.Random(0)
    with path.open("w") as file:
        for step in range(1, lines + 1):
            is_late = 3 * step > 2 * lines and rng.random() < 0.9
            rank, delay = (STRAGGLER, rng.gauss(4, 0.3)) if is_late else (rng.randrange(RANKS), rng.random())
            seconds = 10 + delay
            entry = {"step": step, "loss": step**-0.2 + rng.random() / 9, "grad_norm": 1 + rng.random(), "samples": 64}
            entry |= {"lr": 1e-4, "epoch": 0, "bucket": rng.choice(["51x720x1280", "102x480x854", "1x1024x1024"])}
            entry |= {"step_s": seconds, "data_wait_s": rng.random() / 50, "samples_per_s": 64 / seconds}
            entry |= {"time": "2026-01-01T00:00:00.000+08:00", "peak_gib": 40 + rng.random(), "ranks": RANKS}
            entry |= {"tokens_per_s": 3e6 / seconds, "tflops": 1200 / seconds, "utilisation": 4 / seconds}
            print(json.dumps(entry | {"slowest_rank": rank, "slowest_delay_s": delay}), file=file)


def measure(code: Path, program: str, run: Path) -> str:
    command = [sys.executable, "-c", f"import sys; from pathlib import Path; {program}", str(run)]
    with (run / "printed").open("w") as printed:
        variables = os.environ | {"PYTHONPATH": str(code)}
        process = subprocess.Popen(command, cwd=code, env=variables, stdout=printed, stderr=printed)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((run / "printed").read_text()[-4000:])
    return f"{usage.ru_maxrss / 1024:,.0f} MiB, {usage.ru_utime + usage.ru_stime:.1f} CPU-seconds"


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", sys.argv[1], "mindone_opensora", "configs"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for count in map(int, sys.argv[2:] or ["100000", "1000000"]):
            write_log(Path(folder, "metrics.jsonl"), count)
            for work, program in PROGRAMS.items():
                for title, code in ((sys.argv[1], Path(earlier)), ("this code", ROOT)):
                    print(f"{count:,} lines, {work}, {title}: {measure(code, program, Path(folder))}", flush=True)
