"""Kills a training job with SIGKILL again and again, and checks that it still ends as an undisturbed one does.

It trains a LoRA on a tiny Wan, with a cache and validation, on CPU ranks. Each kill falls at a seeded moment of a
seeded phase. Further arguments go to `mindone-opensora train`.
"""

import argparse
import json
import os
import pkgutil
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from mindone_opensora.base.files import file_digest, write_json
from mindone_opensora.cli.main import main as command_line
from mindone_opensora.parallel.launcher import free_port
from mindone_opensora.training import best
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, read_metrics
from mindone_opensora.weights import run

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.flags import overridden  # noqa: E402

PHASES = {
    "caching": "mindone_opensora.data.cache.store:ShardWriter.append",
    "step": "mindone_opensora.training.loop:Trainer.train_once",
    "save": "mindone_opensora.training.loop:Trainer.save",
    "writing": "mindone_opensora.training.checkpoint:write_share",
    "commit": "mindone_opensora.training.checkpoint:commit",
    "pruning": "mindone_opensora.training.checkpoint:prune",
    "validation": "mindone_opensora.training.loop:Trainer.validate",
}
STEPS_PER_KILL = 5  # more than a job gets through on average, so that the run outlasts all kills
TIMES = ("step_s", "data_wait_s", "samples_per_s", "time", "peak_gib", "tokens_per_s", "tflops", "utilisation")
TIMES += ("slowest_rank", "slowest_delay_s")
SETTINGS = [
    *("-c", "wan/tiny-t2v", f"--model_path={ROOT}/tests/inputs/pipeline", "--lora_rank=2", "--use_ema=True"),
    *("--vae_checkpoint=None", "--t5_model_name_or_path=None", "--device_target=CPU", "--zero_stage=2"),
    *(f"--csv_path={ROOT}/tests/footage/all.csv", "--image_size", "16", "16", "--num_frames=1", "--batch_size=1"),
    *(f"--val_csv_path={ROOT}/tests/footage/all.csv", "--val_batches=2", "--num_eval_timesteps=1", "--val_steps=8"),
    *("--views_per_clip=4", "--start_learning_rate=0.03", "--ckpt_save_steps=2", "--ckpt_max_keep=1", "--resume=auto"),
    "--lora_targets=attn1.to_v",  # one layer of each block, which compiles soonest
]


class Kill(NamedTuple):
    phase: str
    rank: int
    turn: int  # how many times the job enters the phase before this one
    delay: float  # seconds into it
    at_last_step: bool = False


def be_a_process_of_the_job(notes: Path, kill: Kill | None, arguments: Sequence[str]) -> int:
    """Run the command line. A rank notes how long its phases take, and kills the job if that is its task."""
    from mindone_opensora.commands import train  # noqa: F401

    rank, turns = os.environ.get("MS_NODE_ID", "0" if "MS_ROLE" not in os.environ else "none"), Counter[str]()

    def kill_the_job(_number: int, frame: FrameType | None) -> None:
        ours = [each for each in traceback.extract_stack(frame) if "mindone_opensora" in Path(each.filename).parts]
        (notes / "killed").write_text(" > ".join(f"{Path(each.filename).stem}.{each.name}" for each in ours[-3:]))
        for process in sorted(json.loads((notes / "processes").read_text()), key=lambda each: each == os.getpid()):
            os.kill(process, signal.SIGKILL)

    def watched(phase: str, function: Callable) -> Callable:
        def call(*given: Any, **named: Any) -> Any:
            misses = -1
            if kill and (kill.phase, str(kill.rank)) == (phase, rank):
                misses, turns[phase] = turns[phase] - kill.turn, turns[phase] + 1
                if kill.at_last_step:
                    misses = 0 if given[0].progress.step == given[0].progress.last_step else -1
                if misses >= 0:  # if the phase ends too soon, its next turn is tried with a shorter delay
                    signal.setitimer(signal.ITIMER_REAL, max(kill.delay / 2**misses, 1e-6))
            started, result = time.perf_counter(), function(*given, **named)
            if misses >= 0:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if rank == "0" and not kill:
                with (notes / phase).open("a") as stream:
                    print(time.perf_counter() - started, file=stream)
            return result

        return call

    signal.signal(signal.SIGALRM, kill_the_job)
    for phase, name in PHASES.items():
        owner, attribute = name.replace(":", ".").rsplit(".", 1)
        setattr(pkgutil.resolve_name(owner), attribute, watched(phase, pkgutil.resolve_name(name)))
    return command_line(arguments)


def run_job(folder: Path, arguments: Sequence[str], ranks: int, kill: Kill | None = None) -> str:
    """Return where the job was when it was killed."""
    roles: list[dict[str, str]] = [{}]
    if ranks > 1:
        shared = {"MS_WORKER_NUM": str(ranks), "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": str(free_port())}
        shared["MS_WORKER_IP"] = "127.0.0.1"
        roles = [{**shared, "MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)} for rank in range(ranks)]
        roles.append({**shared, "MS_ROLE": "MS_SCHED"})
    folder.mkdir(exist_ok=True)
    log, place = folder / "log", folder / "killed"
    place.unlink(missing_ok=True)
    command = [sys.executable, __file__, "--job", json.dumps(kill), *arguments, f"--output_path={folder / 'run'}"]
    command.append(f"--cache_folder={folder / 'cache'}")
    processes: list[subprocess.Popen] = []
    try:
        with log.open("a") as stream:
            for role in roles:
                options = {"stdin": subprocess.DEVNULL, "stdout": stream, "stderr": stream, "cwd": folder}
                environment = os.environ | role | {"GLOG_v": "3", "TMPDIR": str(folder)}  # a killed job cannot tidy up
                processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **options))
        write_json(folder / "processes", [process.pid for process in processes])
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    if place.exists() if kill else not any(statuses):
        return place.read_text() if kill else ""
    sys.exit(f"The job ended by itself, with {statuses}:\n{log.read_text(errors='replace')[-4000:]}")


def planned_kills(count: int, ranks: int, rng: random.Random, notes: Path) -> list[Kill]:
    """Up to five fall as the cache is filled, the next as a save is written, and the last in the final validation."""
    seconds = {phase: list(map(float, (notes / phase).read_text().split())) for phase in PHASES}
    phases = ["caching"] * min(count // 10, 5) + ["writing"]
    while len(phases) < count:
        phases += rng.sample(list(PHASES)[1:], len(PHASES) - 1)
    kills = []
    for phase in phases[: count - 1]:
        rank = 0 if phase in ("caching", "commit", "pruning") else rng.randrange(ranks)
        turn = rng.randrange(1, 4) if phase == "step" else rng.randrange(2)  # a job's first step is its compilation
        kills.append(Kill(phase, rank, turn, rng.random() * statistics.median(seconds[phase])))
    return [*kills, Kill("validation", 0, 0, rng.random() * min(seconds["validation"]) / 2, at_last_step=True)]


def outcome(output: Path) -> dict[str, Any]:
    checkpoints = {}
    for checkpoint in map(run.Checkpoint, run.list_checkpoints(output)):
        checkpoint.verify(present := [path.name for path in checkpoint.path.glob("*.safetensors")])
        checkpoints[checkpoint.path.name] = {name: checkpoint.record["files"][name] for name in present}
    files = [path for path in output.rglob("*") if not {"tensorboard", "compile_cache"} & set(path.parts)]
    return {
        "logged steps": [{k: v for k, v in entry.items() if k not in TIMES} for entry in read_metrics(output / FILE)],
        "validations": read_metrics(output / VALIDATION_FILE),
        "skipped clips": read_metrics(output / SKIPPED_FILE),
        "best checkpoint": [(best.read_best(output), os.readlink(output / best.LINK))],
        "checkpoints' checksums": checkpoints,
        "previews": {str(p.relative_to(output)): file_digest(p) for p in output.glob("previews/*/*") if p.is_file()},
        "names of files": sorted(path.relative_to(output) for path in files),
    }


def soak(folder: Path, count: int, ranks: int, seed: int, extra: Sequence[str]) -> bool:
    arguments = ["train", *overridden([*SETTINGS, f"--train_steps={STEPS_PER_KILL * (count + 2)}", *extra])]
    calm, killed = folder / "calm", folder / "killed"
    run_job(calm, arguments, ranks)
    kills = planned_kills(count, ranks, random.Random(seed), calm)
    for number, kill in enumerate(kills, 1):
        place = run_job(killed, arguments, ranks, kill)
        saved = max(map(run.checkpoint_step, run.list_checkpoints(killed / "run")), default=0)
        logged = len(read_metrics(killed / "run" / FILE))
        print(f"Kill {number}, {kill.phase}, {logged} steps logged and {saved} saved; rank {kill.rank} was in {place}")
    run_job(killed, arguments, ranks)
    print("Kills by phase:", ", ".join(f"{phase} {n}" for phase, n in Counter(kill.phase for kill in kills).items()))
    ours, expected = outcome(killed / "run"), outcome(calm / "run")
    for name, values in expected.items():
        print(f"{name} ({len(values)}): {'the same' if ours[name] == values else 'DIFFERENT'}")
    print(f"After {count} kill(s) the run {'equals' if ours == expected else 'DIFFERS from'} the undisturbed one.")
    return ours == expected


def main() -> int:
    if sys.argv[1:2] == ["--job"]:
        kill = json.loads(sys.argv[2])
        return be_a_process_of_the_job(Path.cwd(), kill and Kill(*kill), sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kill_seed", type=int, default=0, help="Decides the moments.")
    parser.add_argument("--folder", type=Path, help="A new folder that keeps both runs and their logs.")
    values, extra = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs end too
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="soak-kill-") as scratch:
        if values.folder:
            values.folder.mkdir(parents=True)
        folder = (values.folder or Path(scratch)).resolve()
        return 0 if soak(folder, values.kills, values.ranks, values.kill_seed, extra) else 1


if __name__ == "__main__":
    sys.exit(main())
