"""What a rank notes for its watcher, and what the watcher makes of a stack."""

import concurrent.futures
import faulthandler
import os
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from mindone_opensora.base import pulse
from mindone_opensora.base.waiting import doing
from mindone_opensora.parallel.supervision import messages, stacks
from mindone_opensora.parallel.supervision.messages import RankReport


@pytest.fixture
def noted(tmp_path, monkeypatch):
    monkeypatch.setenv(pulse.FOLDER_VARIABLE, str(tmp_path))
    return lambda: pulse.read(tmp_path / str(os.getpid()))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pulse, "time", clock)
    return clock


def test_work_is_noted_before_it_begins_and_a_wait_comes_first(noted):
    with doing("Loading"):
        with doing("Waiting for the storage"), doing("Hashing"):
            assert noted().work == "Waiting for the storage"
        assert noted().work == "Loading"
    assert noted().work == ""


def test_a_step_is_expected_to_take_what_its_shape_took_without_compiling_or_saving(noted, clock):
    expected = []
    for shape, seconds, compiles in pulse.steps(
        [("small", 900, True), ("small", 1, False), ("large", 200, False), ("small", 1, False), ("large", 200, False)]
    ):
        pulse.note_launch(shape)
        expected.append(noted().expected_seconds)
        with pulse.working("Compiling", compiles=True) if compiles else doing("Validating"):
            pulse.note_launch("large")
            clock.now += 5000
        clock.now += 0 if compiles else seconds
        usual = noted().usual_seconds
    assert expected == [None, None, None, 1, 200] and usual == 1
    assert noted().usual_seconds is None


def test_a_graphs_first_call_counts_as_work(noted):
    import numpy as np

    from mindone_opensora.backend.graph import Field, Graph

    graph = Graph(lambda _: noted().work, [Field("x", "float32", ("N",))], dynamic=False, title="it")
    assert [graph({"x": np.zeros(length)}) for length in (1, 1, 2)] == ["Compiling it", "", "Compiling it"]


def test_the_main_threads_stack_is_found_among_the_others(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as threads, (tmp_path / "dump").open("w") as file:
        threads.submit(faulthandler.dump_traceback, file).result()
    frames = stacks.frames_of((tmp_path / "dump").read_text(), threading.get_ident())
    assert "test_the_main_threads_stack_is_found_among_the_others" in [frame.function for frame in frames]


@pytest.mark.parametrize(
    ("calls", "place"),
    [
        (["/envs/mindspore/lib/threading.py:wait", "{ours}/training/loop.py:train"], "own code"),
        (["{ours}/data/batching.py:updates"], "own code"),
        (["{ours}/training/step.py:update"], "device"),
        (["{mindspore}/common/tensor.py:asnumpy", "{ours}/parallel/exchange.py:numbers"], "device"),
        (["/lib/ast.py:parse", "{mindspore}/graph/api.py:compile"], "compiler"),
        (["/lib/threading.py:wait", "/lib/concurrent/futures/_base.py:result"], "helpers"),
    ],
)
def test_a_stack_tells_what_the_rank_may_wait_for(calls, place):
    ours, mindspore = (os.path.dirname(find_spec(name).origin) for name in ("mindone_opensora", "mindspore"))
    parts = (call.format(ours=ours, mindspore=mindspore).split(":") for call in calls)
    assert stacks.place_of([stacks.Frame(file, "1", function) for file, function in parts]) == place


def test_a_report_may_name_any_file_and_other_programs_datagrams_are_ignored():
    name = os.fsdecode(b"Hashing caf\xe9")
    report = RankReport(node_id="a", attempt=0, rank=0, host="h", process=1, work=name, pulse=pulse.Pulse(work=name))
    data = messages.encode(report)
    assert messages.decode(data, messages.REPORT) == report
    assert [messages.decode(other, messages.ORDER) for other in (data, data[:20], b"hello", b"")] == [None] * 4
