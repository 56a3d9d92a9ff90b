"""How long a save holds training, with an earlier revision's code and with this one's, on the CPU.

python tools/bench_saving.py REVISION [ROUNDS]

Each job is `train` on one pair of Open-Sora 1.2's blocks at full width, with the EMA, and saves into the temporary
folder. The revisions take turns. The hold is the time from the end of a saved update to the start of the next. The
writing also takes processor time from the updates beside it, which a card's would not lose, so that is given too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
INTERVAL, SAVES = 10, 3


def timed_training(arguments: list[str], result: Path) -> int:
    """Runs under either revision's code."""
    from mindone_opensora.cli.main import main
    from mindone_opensora.training.loop import Trainer

    spans, train_once = [], Trainer.train_once

    def timed(*given: Any, **options: Any) -> Any:
        started, entry = time.time(), train_once(*given, **options)
        spans.append((started, time.time()))
        return entry

    with patch.object(Trainer, "train_once", timed):
        status = main(arguments)
    result.write_text(json.dumps(spans))
    return status


def measure(code: Path, folder: Path) -> list[dict[str, float]]:
    """Return the figures of each save but the last, after which nothing is trained."""
    (folder / "table.csv").write_text(f"path,text\n{ROOT}/tests/footage/clips/still.png,a kite\n")
    settings = {"csv_path": str(folder / "table.csv"), "output_path": str(folder / "run"), "device_target": "CPU"}
    settings |= {"depth": 1, "hidden_size": 1152, "num_heads": 16, "use_ema": True, "compile_cache": False}
    settings |= {"image_size": [32, 32], "num_frames": 1, "batch_size": 1}
    settings |= {"ckpt_save_steps": INTERVAL, "train_steps": INTERVAL * (SAVES + 1), "ckpt_max_keep": SAVES + 1}
    (config := folder / "config.yaml").write_text(json.dumps({"base": "opensora-v1-2/tiny", **settings}))
    command = [sys.executable, __file__, "--job", str(folder / "spans.json"), "train", "-c", str(config)]
    done = subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    spans = json.loads((folder / "spans.json").read_text())
    lengths, saves = [end - start for start, end in spans], []
    for step in range(INTERVAL, len(spans), INTERVAL):
        saved, ended = folder / f"run/checkpoints/step-{step:08d}", spans[step - 1][1]
        figures = {"held": spans[step][0] - ended, "whole": (saved / "checkpoint.json").stat().st_mtime - ended}
        figures["slowed"] = sum(lengths[step : step + INTERVAL]) - INTERVAL * statistics.median(lengths[1:])
        saves.append(figures | {"bytes": sum(path.stat().st_size for path in saved.iterdir())})
    return saves


def compare(codes: dict[str, Path], rounds: int) -> None:
    saves: dict[str, list[dict[str, float]]] = {title: [] for title in codes}
    for title in list(codes) * rounds:
        with tempfile.TemporaryDirectory() as folder:
            saves[title] += measure(codes[title], Path(folder))
    holds = []
    for title, own in saves.items():
        held, whole, slowed, size = (statistics.median(each[name] for each in own) for name in own[0])
        print(
            f"{title}: a save of {size / 2**20:,.0f} MiB holds training for {held:.3f} s, and is whole after "
            f"{whole:.2f} s. The next {INTERVAL} updates take {slowed:+.2f} s. These are the medians of {len(own)}; "
            f"the longest hold was {max(each['held'] for each in own):.3f} s."
        )
        holds.append(held)
    print(f"The hold is {holds[1] / holds[0]:.3f} of the earlier one.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        sys.exit(timed_training(sys.argv[3:], Path(sys.argv[2])))
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", sys.argv[1], "mindone_opensora", "configs"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        compare({sys.argv[1]: Path(earlier), "this code": ROOT}, int(sys.argv[2]) if sys.argv[2:] else 2)
