"""A run that fails saves first, and one that is killed at any moment ends as an undisturbed one does."""

import os
import signal
import struct
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from unittest.mock import Mock, patch

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from mindone_opensora.base.errors import UserError
from mindone_opensora.training.board import Board
from mindone_opensora.training.metrics import Metrics
from tests import plain_runs
from tests.plain_runs import results, saved_steps, train_plainly

WATCHED = {"val_csv_path": "held-out.csv", "val_steps": 2, "preview_prompts": ["a kite"]}


class Killed(BaseException):
    """Nothing in the product catches it."""


@contextmanager
def failing(call, error, *methods):
    """Raise `error` in place of that call, counted from 1 over all the methods."""
    calls = count(1)

    def replacement(original):
        def method(*arguments, **named):
            if next(calls) == call:
                raise error
            return original(*arguments, **named)

        return method

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patch.object(owner, name, replacement(getattr(owner, name))))
        yield


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize(
    ("method", "call", "error", "settings", "saved"),
    [
        ((plain_runs.Loader, "read"), 4, UserError("In the cache, the latents are missing."), {}, 3),
        ((plain_runs.Loader, "read"), 4, RuntimeError("can't start new thread"), {}, 3),
        ((plain_runs.Loader, "read"), 6, UserError("Too many have failed."), {"gradient_accumulation_steps": 2}, 2),
        ((plain_runs.Objective, "prepare"), 3, UserError("The embedding has another width."), {}, 2),
        ((plain_runs.Step, "accumulate"), 6, KeyError("a fault"), {"gradient_accumulation_steps": 2}, 2),
        ((plain_runs.Validation, "run"), 2, UserError("A held-out clip is gone."), WATCHED, 2),
        ((plain_runs.Objective, "write_previews"), 3, MemoryError(), WATCHED, 4),
        ((plain_runs.Objective, "write_previews"), 4, MemoryError(), WATCHED, 6),
    ],
)
def test_a_job_that_must_end_saves_first_and_resumes_exactly(tmp_path, method, call, error, settings, saved):
    calm, ended = tmp_path / "calm", tmp_path / "ended"
    train_plainly(calm, **settings)
    with failing(call, error, method), pytest.raises((type(error), UserError)):
        train_plainly(ended, **settings)
    assert saved_steps(ended)[-1:] == [saved]
    train_plainly(ended, **settings)
    ours, expected = results(ended), results(calm)
    assert all(ours[key] == expected[key] for key in ("losses", "validation", "best"))
    assert ours["checksums"][-1] == expected["checksums"][-1]
    assert [name for name in ours["files"] if "previews" in name] == [n for n in expected["files"] if "previews" in n]


def test_an_update_that_fails_half_way_is_not_saved(tmp_path):
    with failing(3, KeyError("a fault"), (plain_runs.Step, "update")), pytest.raises(KeyError):
        train_plainly(tmp_path / "run")
    assert saved_steps(tmp_path / "run") == []


def test_a_save_that_fails_too_does_not_hide_the_cause(tmp_path):
    full = failing(1, OSError(28, "No space left on device"), (plain_runs.Step, "pieces"))
    gone = failing(3, UserError("The latents are missing."), (plain_runs.Loader, "read"))
    with full, gone, pytest.raises(UserError, match="latents are missing"):
        train_plainly(tmp_path / "run")


def test_a_log_that_cannot_be_written_does_not_cost_the_steps(tmp_path):
    broken = OSError(5, "Input/output error")
    with failing(3, broken, (Board, "add")), failing(1, broken, (Board, "flush")), pytest.raises(UserError):
        train_plainly(tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [3]


@pytest.mark.parametrize(("handler", "saved"), [(lambda *_: None, 1), (signal.SIG_IGN, 6)], ids=["terminal", "nohup"])
def test_a_closed_terminal_stops_the_run_with_a_save(tmp_path, monkeypatch, handler, saved):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setattr(plain_runs.Step, "accumulate", lambda *_: [signal.raise_signal(signal.SIGHUP) for _ in "12"])
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        train_plainly(tmp_path / "run")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert saved_steps(tmp_path / "run") == [saved]


def test_updates_that_are_never_finite_cost_neither_the_progress_nor_an_older_checkpoint(tmp_path, monkeypatch):
    def prepare(objective, batch, rng):
        return {"latents": np.array(np.inf if batch.micro.epoch else 1.0)}

    monkeypatch.setattr(plain_runs.Objective, "prepare", prepare)
    train_plainly(tmp_path / "run", train_steps=2)
    for _ in range(2):  # a scheduler that starts the job again must not fill the disk
        with pytest.raises(UserError, match="updates in a row"):
            train_plainly(tmp_path / "run", train_steps=9, max_skipped_updates=2, ckpt_max_keep=1)
        assert saved_steps(tmp_path / "run") == [2, 5]


def shown_by_tensorboard(output):
    """A job's START event hides what earlier jobs logged from its step on."""
    shown = []
    for path in sorted((output / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            if event.session_log.status == SessionLog.START:
                shown = [point for point in shown if point[0] < event.step]
            shown += [(event.step, each.tag, each.simple_value) for each in event.summary.value if "loss" in each.tag]
    return shown


@pytest.mark.parametrize(
    "settings",
    [
        {**WATCHED, "ckpt_save_steps": 4, "train_steps": 8, "is_lora": True},
        {**WATCHED, "val_steps": None, "val_epochs": 1, "ckpt_save_epochs": 1},
        {"preview_prompts": ["a kite"], "val_steps": 2, "ckpt_save_steps": 2, "train_steps": 3},
    ],
    ids=["lora", "by epochs", "previews alone"],
)
def test_a_kill_before_any_write_changes_nothing_in_the_end(tmp_path, settings):
    settings = {**settings, "ckpt_max_keep": 1}
    train_plainly(tmp_path / "calm", **settings)
    expected, board = results(tmp_path / "calm"), shown_by_tensorboard(tmp_path / "calm")
    writes = [(os, "replace"), (os, "rename"), (os, "rmdir"), (Metrics, "log"), (Board, "add")]
    for call in count(1):
        output, status = tmp_path / str(call), None
        with failing(call, Killed(), *writes), suppress(Killed):
            status = train_plainly(output, **settings)
        if status == 0:
            break
        train_plainly(output, **settings)
        assert (results(output), shown_by_tensorboard(output)) == (expected, board), call
    assert call > 20


def test_a_finished_run_is_left_as_it_is(tmp_path):
    train_plainly(tmp_path / "run", **WATCHED, ckpt_save_steps=1, ckpt_max_keep=5)
    before = results(tmp_path / "run")
    with failing(1, AssertionError(), (plain_runs.Validation, "run")):
        train_plainly(tmp_path / "run", **WATCHED, ckpt_max_keep=1)
    assert results(tmp_path / "run") == before


def test_a_run_that_goes_back_forgets_the_later_best_and_previews(tmp_path):
    train_plainly(output := tmp_path / "run", **WATCHED)
    (output / "checkpoints/step-00000006/weights-00000.safetensors").write_bytes(b"cut")
    train_plainly(output, **WATCHED, train_steps=4)
    assert sorted(path.name for path in (output / "previews").iterdir())[-1] == "step-00000004"
    assert (output / "best").resolve().is_dir() and results(output)["best"][0]["step"] <= 4


def test_the_tracker_of_a_resumed_job_gets_every_step_once_and_in_order(tmp_path, monkeypatch):
    with failing(3, Killed(), (plain_runs.Validation, "run")), suppress(Killed):
        train_plainly(tmp_path / "run", **WATCHED, ckpt_save_steps=2)
    wandb = Mock(__spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train_plainly(tmp_path / "run", **WATCHED, trackers=["wandb"])
    sent = [(call.kwargs["step"], "val_loss" in call.args[0]) for call in wandb.init().log.call_args_list]
    assert sent == sorted([(step, False) for step in range(1, 7)] + [(step, True) for step in (0, 2, 4, 6)])
