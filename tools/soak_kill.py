"""Kills a training job with SIGKILL again and again, and checks that it still ends as an undisturbed one does.

It trains the tiny config on CPU ranks. Further arguments go to `mindone-opensora cache` and `train`.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mindone_opensora.parallel.launcher import free_port
from mindone_opensora.training.metrics import FILE, read_metrics
from mindone_opensora.weights import run

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.flags import overridden  # noqa: E402

SAVE_EVERY = 2
STEPS_PER_KILL = 6  # more than a job gets through before its kill, so that the run outlasts them all
COMPARED = ("step", "loss", "grad_norm", "lr", "epoch", "bucket", "samples")
Processes = list[subprocess.Popen]


@contextmanager
def job(arguments: Sequence[str], ranks: int, log: Path) -> Iterator[Processes]:
    """Whatever still runs when the block ends is killed, as when a node is lost."""
    roles: list[dict[str, str]] = [{}]
    if ranks > 1:
        shared = {"MS_WORKER_NUM": str(ranks), "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": str(free_port())}
        shared["MS_WORKER_IP"] = "127.0.0.1"
        roles = [{**shared, "MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)} for rank in range(ranks)]
        roles.append({**shared, "MS_ROLE": "MS_SCHED"})
    command = [sys.executable, "-m", "mindone_opensora", *arguments]
    with log.open("a") as stream:
        options = {"stdout": stream, "stderr": stream, "cwd": log.parent, "start_new_session": True}
        processes = [subprocess.Popen(command, env=os.environ | role, **options) for role in roles]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def wait_for(condition: Callable[[], object], processes: Processes, log: Path) -> None:
    while not condition():
        statuses = [process.poll() for process in processes]
        if (any(statuses) or None not in statuses) and not condition():
            sys.exit(f"The job ended by itself, with {statuses}:\n{log.read_text(errors='replace')[-4000:]}")
        time.sleep(0.002)


def finish(arguments: Sequence[str], ranks: int, log: Path) -> None:
    with job(arguments, ranks, log) as processes:
        wait_for(lambda: all(process.poll() == 0 for process in processes), processes, log)


def saved_step(output: Path) -> int:
    return max(map(run.checkpoint_step, run.list_checkpoints(output)), default=0)


def is_saving(output: Path, step: int) -> bool:
    return any((output / run.FOLDER).glob(f".*step-{step:08d}"))


def catch_a_save(output: Path, after: int, delay: float, processes: Processes, log: Path) -> None:
    """Freeze the job in a save of a later step. A save that has ended by then is passed over for the next."""
    while True:
        step = max(after, saved_step(output)) // SAVE_EVERY * SAVE_EVERY + SAVE_EVERY
        wait_for(lambda step=step: is_saving(output, step) or saved_step(output) >= step, processes, log)
        time.sleep(delay)
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        if is_saving(output, step):
            return
        for process in processes:
            process.send_signal(signal.SIGCONT)
        delay = 0


def kill_once(moment: str, rng: random.Random, arguments: Sequence[str], ranks: int, output: Path) -> str:
    log, start = output.with_suffix(".log"), saved_step(output)
    steps, share = rng.randint(1, 3), rng.random()
    with job(arguments, ranks, log) as processes:
        if moment == "save":
            catch_a_save(output, start + steps, share * 0.03, processes, log)
        elif moment == "start":
            time.sleep(share * 20)
        else:
            before = len(read_metrics(output / FILE))  # these may be replaced, and do not show this job's progress
            target = max(start + steps, before + 1)
            wait_for(lambda: len(read_metrics(output / FILE)) >= target, processes, log)
            time.sleep(share * 0.1)
    unfinished = ", and an unfinished one" if any((output / run.FOLDER).glob(".*step-*")) else ""
    return f"{len(read_metrics(output / FILE))} steps logged, checkpoint {saved_step(output)}{unfinished}"


def outcome(output: Path) -> tuple[list[list[object]], dict[str, str]]:
    final = run.newest_checkpoint(output)
    final.verify(final.files())
    return [[entry[key] for key in COMPARED] for entry in read_metrics(output / FILE)], final.record["files"]


def soak(folder: Path, kills: int, ranks: int, seed: int, extra: Sequence[str]) -> bool:
    steps = STEPS_PER_KILL * (kills + 2)
    settings = ["-c", f"{ROOT}/configs/opensora-v1-2/tiny.yaml", f"--csv_path={ROOT}/tests/footage/all.csv"]
    settings += ["--device_target=CPU", "--depth=1", "--image_size", "24", "40", "--num_frames=5", "--batch_size=2"]
    settings += ["--drop_remainder=True", "--gradient_accumulation_steps=2", "--zero_stage=2", "--resume=auto"]
    settings += [f"--train_steps={steps}", f"--ckpt_save_steps={SAVE_EVERY}", "--ckpt_max_keep=1"]
    settings = overridden([*settings, f"--cache_folder={folder / 'cache'}", *extra])
    calm, killed = folder / "calm", folder / "killed"
    finish(["cache", *settings], 1, folder / "cache.log")
    finish(["train", *settings, f"--output_path={calm}"], ranks, calm.with_suffix(".log"))
    arguments, rng = ["train", *settings, f"--output_path={killed}"], random.Random(seed)
    for number in range(kills):
        moment = rng.choices(("save", "step", "start"), (2, 2, 1))[0] if number else "save"
        print(f"Kill {number + 1}, in a {moment}: {kill_once(moment, rng, arguments, ranks, killed)}", flush=True)
    finish(arguments, ranks, killed.with_suffix(".log"))
    same = outcome(killed) == outcome(calm)
    verdict = "are the same" if same else "DIFFER"
    print(f"After {kills} kill(s), the {steps} logged steps and the final checkpoint's checksums {verdict}.")
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kill_seed", type=int, default=0, help="Decides the moments. The first is always in a save.")
    values, extra = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs end too
    with tempfile.TemporaryDirectory(prefix="soak-kill-") as folder:
        return 0 if soak(Path(folder), values.kills, values.ranks, values.kill_seed, extra) else 1


if __name__ == "__main__":
    sys.exit(main())
