"""Checkpoints that are written beside training. Here ranks are threads, and a test decides when a disk answers."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.parallel.layout import Piece
from mindone_opensora.parallel.topology import Group
from mindone_opensora.training import checkpoint, saving, snapshot
from mindone_opensora.training.metrics import FILE, read_metrics
from mindone_opensora.training.saving import Saver, State
from mindone_opensora.weights import run
from tests.plain_runs import HELD_OUT_LOSSES, results, saved_steps, train_plainly

HANG_SECONDS = 60  # only so that a deadlock ends
FULL = OSError(28, "No space left on device")


class Step:
    """As on the CPU, it hands out the memory that its updates change."""

    slots = ("weights", "exp_avg", "exp_avg_sq")

    def __init__(self, rank=0):
        self.rank, self.values, self.updates = rank, np.full(3, rank + 1, np.float32), 1

    def pieces(self, slot):
        yield Piece("w", 3 * self.rank, 3 * self.rank + 3, 0), self.values.view

    def record(self):
        return {"config": {}, "updates": self.updates}


class Threads(Exchange):
    def __init__(self, rank, barrier, rows):
        super().__init__(Group("threads", len(rows), rank))
        self.barrier, self.rows, self.thread = barrier, rows, threading.current_thread()

    def numbers(self, values):
        assert threading.current_thread() is self.thread
        self.rows[self.group.rank] = values
        self.barrier.wait(HANG_SECONDS)
        gathered = np.array(self.rows, np.float32)
        self.barrier.wait(HANG_SECONDS)
        return gathered


def on_two_ranks(outputs, program):
    """Return each rank's error."""
    barrier, rows = threading.Barrier(2), [None, None]

    def be_rank(rank):
        exchange = Threads(rank, barrier, rows)
        with Saver(outputs[rank], exchange) as saver:
            saver.save({"step": 1}, {"net": Step(rank)}, keep=1)
            program(saver, exchange)

    with ThreadPoolExecutor(2) as ranks:
        return [rank.exception() for rank in [ranks.submit(be_rank, rank) for rank in range(2)]]


def until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def train_on(saver, exchange):
    def is_over():
        saver.hear(highest := State(int(exchange.numbers([saver.state]).max())))
        return highest == State.IDLE

    until(is_over)


def stored(output, step=1, length=3):
    found = run.Checkpoint(run.checkpoint_path(output, step))
    found.verify(found.files())
    assert sorted(path.name for path in found.path.iterdir()) == sorted([run.RECORD, *found.files()])
    return found.read("net", "exp_avg", "w", 0, length).tolist()


@pytest.fixture
def disk(monkeypatch):
    """The `slow` ranks' background writes wait until it `answers`, and those of the `full` ones then fail."""
    disk, write = SimpleNamespace(answers=threading.Event(), slow={0}, full=set()), checkpoint.write_share

    def write_share(staging, share, rank, check_in):
        if rank in disk.slow and threading.current_thread().name.startswith("save"):
            assert disk.answers.wait(HANG_SECONDS)
        if rank in disk.full:
            raise FULL
        write(staging, share, rank, check_in)

    monkeypatch.setattr(checkpoint, "write_share", write_share)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return disk


def test_the_state_of_the_saved_step_is_written_while_later_updates_change_it(tmp_path, disk):
    with Saver(tmp_path, ONE_RANK) as saver:
        saver.save({"step": 1}, {"net": (step := Step())}, keep=1)
        step.values[:], step.updates = np.nan, 2
        assert saver.state == State.WRITING and not saved_steps(tmp_path)
        disk.answers.set()
        saver.finish()
    assert stored(tmp_path) == [1, 1, 1]
    assert run.newest_checkpoint(tmp_path).record["objectives"]["net"]["updates"] == 1


def test_the_next_save_waits_for_the_one_copy_and_uses_it_again(tmp_path, disk, monkeypatch):
    rooms, copied = [], snapshot.copied
    monkeypatch.setattr(snapshot, "copied", lambda share, room: rooms.append(room) or copied(share, room))
    with Saver(tmp_path, ONE_RANK) as saver:
        saver.save({"step": 1}, {"net": (step := Step())}, keep=2)
        step.values[:] = 2
        threading.Timer(0.1, disk.answers.set).start()
        saver.save({"step": 2}, {"net": step}, keep=2)
        saver.finish()
    assert [stored(tmp_path, 1), stored(tmp_path, 2)] == [[1] * 3, [2] * 3]
    assert rooms[0] is rooms[1] and rooms[0].size == 9


def test_ranks_without_room_for_their_copies_say_so_and_write_at_once(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(snapshot, "free_memory", lambda: 100)  # enough for one rank's 36 bytes
    disk.slow = {0, 1}
    assert on_two_ranks([tmp_path] * 2, train_on) == [None, None]
    assert stored(tmp_path, length=6) == [1, 1, 1, 2, 2, 2] and caplog.text.count("Training will wait") == 2


def test_a_container_has_what_its_limit_leaves(tmp_path, monkeypatch):
    (tmp_path / "memory.stat").write_text("anon 600\nfile 300\nshmem 100\n")
    monkeypatch.setattr(snapshot, "_CONTAINER_USAGE", [tmp_path / "memory.stat", tmp_path / "absent"])
    monkeypatch.setattr(snapshot, "host_memory", lambda: 1000)
    assert snapshot.free_memory() == 300


def test_a_checkpoint_becomes_whole_in_the_middle_of_an_update_but_not_before_the_last_share(tmp_path, disk):
    def update(saver, exchange):
        if exchange.group.rank == 0:
            until(lambda: saver.state == State.COMPLETING)
            assert not saved_steps(tmp_path)
            disk.answers.set()
        until(lambda: saved_steps(tmp_path))

    disk.slow = {1}
    assert on_two_ranks([tmp_path] * 2, update) == [None, None]
    assert stored(tmp_path, length=6) == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_under_one_rank_ends_all_without_waiting_for_the_next_save(tmp_path, disk, rank):
    disk.slow, disk.full = set(), {rank}
    errors = list(map(str, on_two_ranks([tmp_path] * 2, train_on)))
    assert "step-00000001: No space left on device. Earlier checkpoints are intact" in errors[rank]
    assert errors[1 - rank] == f"Rank {rank} failed: {errors[rank]}"
    assert not any((tmp_path / run.FOLDER).iterdir())


def test_nodes_that_do_not_share_the_folder_are_told_so(tmp_path):
    for error in on_two_ranks([tmp_path / "a", tmp_path / "b"], train_on):
        assert "cannot see the files of rank 1" in str(error) and "storage that all nodes share" in str(error)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_alone_stays_until_the_checkpoint_is_whole(tmp_path, disk, monkeypatch, failing):
    def fail(saver, exchange):
        if exchange.group.rank == failing:
            threading.Timer(0.2, disk.answers.set).start()
            raise MemoryError
        until(lambda: seen)

    def leave(saver, *error, original=Saver.__exit__):
        original(saver, *error)
        seen.append(saved_steps(tmp_path))

    seen, disk.slow = [], {1 - failing}
    monkeypatch.setattr(Saver, "__exit__", leave)
    assert isinstance(on_two_ranks([tmp_path] * 2, fail)[failing], MemoryError) and seen[0] == [1]


def test_it_does_not_stay_for_ever_for_a_rank_that_is_dead(tmp_path, disk, monkeypatch):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(saving, "_PATIENCE_SECONDS", 0.1)
    disk.slow, disk.full = set(), {1}
    assert all(isinstance(error, ConnectionError) for error in on_two_ranks([tmp_path] * 2, fail))
    assert not saved_steps(tmp_path)


def test_a_second_ctrl_c_gives_the_save_up(tmp_path, disk):
    with pytest.raises(KeyboardInterrupt), Saver(tmp_path, ONE_RANK) as saver:
        saver.save({"step": 1}, {"net": Step()}, keep=1)
        threading.Thread(target=lambda: saver._given_up.wait(HANG_SECONDS) and disk.answers.set()).start()
        raise KeyboardInterrupt
    assert not any(tmp_path.rglob("*.safetensors"))


@pytest.fixture
def slowest_disk(disk, monkeypatch):
    """It writes only while training waits for it, so training is as far ahead as it can be."""

    def finish(saver, original=Saver.finish):
        disk.answers.set()
        original(saver)
        disk.answers.clear()

    monkeypatch.setattr(Saver, "finish", finish)
    return disk


VALIDATED = {"val_csv_path": "held-out.csv", "val_steps": 2, "train_steps": 8, "ckpt_max_keep": 1}


@pytest.mark.usefixtures("slowest_disk")
def test_a_worse_validation_does_not_beat_a_best_one_that_is_still_being_written(tmp_path, monkeypatch):
    monkeypatch.setitem(HELD_OUT_LOSSES, 2, 1.0)
    train_plainly(tmp_path / "run", **VALIDATED)
    assert results(tmp_path / "run")["best"][1] == "step-00000002" and saved_steps(tmp_path / "run") == [2, 8]


@pytest.mark.parametrize(
    ("settings", "reserved"),
    [({"ckpt_save_steps": 5}, [1]), ({"ckpt_save_minutes": 60}, [1]), (VALIDATED, [1]), ({"ckpt_save_steps": 6}, [])],
)
def test_memory_is_set_aside_after_the_first_update_if_a_save_may_need_it(tmp_path, monkeypatch, settings, reserved):
    def reserve(saver, steps, original=Saver.reserve):
        updates.append(steps["denoiser"].updates)
        original(saver, steps)

    updates = []
    monkeypatch.setattr(Saver, "reserve", reserve)
    train_plainly(tmp_path / "run", **settings)
    assert updates[:1] == reserved


def test_a_failed_write_ends_the_run_with_its_cause(tmp_path, slowest_disk):
    slowest_disk.full = {0}
    with pytest.raises(UserError, match="step-00000002: No space left"):
        train_plainly(tmp_path / "run", **VALIDATED)
    assert not saved_steps(tmp_path / "run") and not (tmp_path / "run/best.json").exists()


@pytest.mark.parametrize("is_lora", [False, True])
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path, slowest_disk, monkeypatch, is_lora):
    """A kill leaves the folder as it is at that moment, so each copy stands for one."""
    output, copies = tmp_path / "run", []

    def copying_first(original):
        def call(*arguments, **named):
            if saved_steps(output) or copies:
                copies.append(shutil.copytree(output, tmp_path / str(len(copies)), symlinks=True))
            return original(*arguments, **named)

        return call

    with monkeypatch.context() as patched:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patched.setattr(os, name, copying_first(getattr(os, name)))
        train_plainly(output, is_lora, **VALIDATED)
    expected = results(output)
    assert any(read_metrics(copy / FILE)[-1]["step"] > 4 and saved_steps(copy) == [2] for copy in copies)
    slowest_disk.slow = set()
    for copy in copies:
        newest = run.newest_checkpoint(copy)
        newest.verify(newest.files())
        train_plainly(copy, is_lora, **VALIDATED)
        assert results(copy) == expected, copy.name
