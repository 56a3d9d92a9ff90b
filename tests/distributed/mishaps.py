"""The command line, in which the last rank meets a mishap: `mishaps.py FOLDER ATTEMPT:STEP:NAME,... COMMAND ...`.

A step of `sample` is one of that rank's samples.
"""

import ctypes
import os
import signal
import sys
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

from mindone_opensora.cli.main import main
from mindone_opensora.parallel.supervision.messages import Contact
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.training.loop import Trainer
from mindone_opensora.training.step import TrainStep
from mindone_opensora.weights.run import list_checkpoints


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(_):
    os.kill(os.getpid(), signal.SIGSTOP)


def spin_in_python(_):
    while True:
        pass


def hang_in_native_code(_):
    while True:
        ctypes.PyDLL(None).pause()  # with Python's lock held


def wait_for_the_test(folder):
    while not (folder / "go-on").exists():
        time.sleep(0.05)


MISHAPS = {each.__name__: each for each in (kill, freeze, spin_in_python, hang_in_native_code, wait_for_the_test)}


def run(folder, plan, arguments):
    due, train_once, accumulate, current = {}, Trainer.train_once, TrainStep.accumulate, []
    for attempt, step, name in (entry.split(":") for entry in plan.split(",") if entry):
        if int(attempt) == Contact.given().attempt:
            due[int(step)] = name

    def noting_the_trainer(trainer, *rest):
        current[:] = [trainer]
        return train_once(trainer, *rest)

    def after_the_mishap(*arguments):
        (trainer,) = current
        world, step = trainer.topology.world, trainer.progress.step
        if world.rank == world.size - 1 and (name := due.pop(step + 1, None)):
            while not list_checkpoints(trainer.output):
                time.sleep(0.05)
            (folder / f"{name}.began").touch()
            MISHAPS[name](folder)
        return accumulate(*arguments)

    videos, samples = Generation.videos, count(1)

    def sampling_after_the_mishap(*arguments):
        if os.environ["MS_NODE_ID"] == "1" and (name := due.get(next(samples))):
            MISHAPS[name](folder)
        return videos(*arguments)

    with (
        patch.object(Generation, "videos", sampling_after_the_mishap),
        patch.object(Trainer, "train_once", noting_the_trainer),
        patch.object(TrainStep, "accumulate", after_the_mishap),
    ):
        return main(arguments)


if __name__ == "__main__":
    raise SystemExit(run(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
