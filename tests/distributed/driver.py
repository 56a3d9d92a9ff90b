"""Runs several scenarios in one launched job, since starting ranks is slow. Each rank leaves a report for each."""

import json
import logging
import os
import resource
import signal
import sys
import time
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.cache import cache
from mindone_opensora.commands.sample import sample
from mindone_opensora.commands.train import train
from mindone_opensora.config.load import Layer, resolve, train_schema
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.loader import Loader
from mindone_opensora.media.source import BadClip
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.training import checkpoint
from mindone_opensora.training.loop import Trainer
from mindone_opensora.training.step import TrainStep, _Gradients
from tests.distributed.jobs import DELAY_SECONDS
from tests.distributed.one_layer import OneLayer, one_layer_objective
from tests.no_zeros import no_zeros
from tests.virtual_card import faults

COMMANDS = {"train": train, "cache": cache, "sample": sample}


def before_calls(owner, name, numbers, action):
    """Patch a method so that `action` gets its arguments before the given calls, counted from 1."""
    original, calls = getattr(owner, name), count(1)

    def method(*arguments, **named):
        if next(calls) in numbers:
            action(*arguments)
        return original(*arguments, **named)

    return patch.object(owner, name, method)


def infinite_batch(calls):
    return before_calls(TrainStep, "accumulate", calls, lambda _, batch: batch["latents"].fill(np.inf))


def broken_weights(saves):
    def spoil(trainer, _):
        trainer.steps["denoiser"].optimizer.state("weights", 0)[:] = np.nan

    return before_calls(Trainer, "save", saves, spoil)


def full_disk(saves):
    limit = (100_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    return before_calls(checkpoint, "write_share", saves, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, limit))


def sigterm(calls):
    return before_calls(TrainStep, "accumulate", calls, lambda *_: os.kill(os.getpid(), signal.SIGTERM))


def out_of_memory(calls):
    def refuse(*_):
        raise RuntimeError("Device(id:0) memory isn't enough and alloc failed, kernel name: Default/MatMul-op1")

    return before_calls(TrainStep, "accumulate", calls, refuse)


def dead_decoder(clips):
    """Before one of these clips is asked for, kill the decoder, once there is one."""

    def kill(loader, *_):
        while not loader.pool.process_ids:
            time.sleep(0.01)
        os.kill(loader.pool.process_ids[0], signal.SIGKILL)

    return before_calls(Loader, "_start", clips, kill)


def unreadable_once(reads):
    """As on a flaky mount: these reads fail, on this rank alone."""
    original, calls = Loader._start, count(1)

    def start(loader, micro, slot, clip):
        if next(calls) not in reads:
            return original(loader, micro, slot, clip)
        failed = Future()
        failed.set_result(BadClip(loader.dataset.name(clip), "the mount timed out"))
        return failed

    return patch.object(Loader, "_start", start)


def lost_entry(batches):
    def refuse(*_):
        raise UserError("A cache entry is missing.")

    return before_calls(Loader, "_report_failures", batches, refuse)


def failing_validation(passes):
    def refuse(*_):
        raise ValueError("a fault in the validation")

    return before_calls(TrainStep, "score", passes, refuse)


def slow_batch(calls):
    return before_calls(OneLayer, "prepare", calls, lambda *_: time.sleep(DELAY_SECONDS))


def slow_before_pass(calls):
    return before_calls(TrainStep, "accumulate", calls, lambda *_: time.sleep(DELAY_SECONDS))


def slow_card(calls):
    return before_calls(_Gradients, "__call__", calls, lambda *_: time.sleep(DELAY_SECONDS))


def _reducing_wrongly(updates, takes_part):
    """From the first of these updates on, this rank goes on with its own gradients in place of their sum."""

    def spoil(step, _):
        right = step.sharding.reduce

        def wrong(*own):
            squares = right(*own)[0] if takes_part else own[0][:1] ** 2
            return squares, *(vector.copy() for vector in own)  # the step frees what it handed over

        step.sharding.reduce = wrong

    return before_calls(TrainStep, "update", updates, spoil)


def own_gradient(updates):
    return _reducing_wrongly(updates, takes_part=True)


def no_reduction(updates):
    return _reducing_wrongly(updates, takes_part=False)


FAULTS = {f.__name__: f for f in (infinite_batch, broken_weights, full_disk, sigterm, out_of_memory, dead_decoder)}
FAULTS |= {f.__name__: f for f in (unreadable_once, own_gradient, no_reduction, lost_entry, failing_validation)}
FAULTS |= {f.__name__: f for f in (slow_batch, slow_before_pass, slow_card)}
# Each holds for the whole of a scenario that names it.
PATCHES = {"one_layer": one_layer_objective, "no_zeros": no_zeros, **faults.FAULTS}
PATCHES["small_shards"] = lambda: patch("mindone_opensora.parallel.sharding.SMALLEST_SCATTERED", 64)


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def play(scenario, folder):
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("MS_NODE_ID", "0")))
    command, layers = COMMANDS[scenario["command"]], [Layer("The test", scenario["settings"])]
    schema = SampleConfig if command is sample else train_schema(layers)
    messages, limit = Messages(), resource.getrlimit(resource.RLIMIT_FSIZE)
    report = {"result": None, "error": None, "log": messages.lines}
    logging.getLogger("mindone_opensora").addHandler(messages)
    print(f"{scenario['name']} begins after {time.process_time():.0f} CPU-seconds", flush=True)
    try:
        with ExitStack() as stack:
            for name in scenario["patches"]:
                stack.enter_context(PATCHES[name]())
            if (fault := scenario["fault"]) and fault["rank"] in (rank, "all"):
                stack.enter_context(FAULTS[fault["kind"]](fault["at"]))
            report["result"] = command(resolve(schema, layers))
    except UserError as error:
        report["error"] = str(error)
        if not isinstance(error, SharedError):
            raise SystemExit(2) from error
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        logging.getLogger("mindone_opensora").removeHandler(messages)
        if os.environ.get("MS_ROLE") != "MS_SCHED":
            text = json.dumps(report, default=lambda value: getattr(value, "__dict__", str(value)))
            (folder / f"{scenario['name']}.{rank}.json").write_text(text)


if __name__ == "__main__":
    logging.getLogger("mindone_opensora").setLevel(logging.INFO)
    script = Path(sys.argv[1])
    for scenario in json.loads(script.read_text()):
        play(scenario, script.parent)
