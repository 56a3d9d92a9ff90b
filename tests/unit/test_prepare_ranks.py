"""`prepare` on several ranks. Here they are threads; tests/distributed has those of a launcher."""

# ruff: noqa: F811

import errno
import fcntl
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.commands.prepare import prepare, prepare_as_rank
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.preparation import analysis, contents, cutting, lease, messages, pieces, shares, team
from mindone_opensora.preparation.shares import Place
from mindone_opensora.preparation.workload import Workload, part_counts
from tests.unit.test_prepare import film, rows, shots
from tests.unit.test_prepare_edits import all_cores, decoded, model, out, run, save, texts  # noqa: F401
from tests.unit.test_prepare_first_format import STORED

HANG_SECONDS = 600  # only so that a deadlock ends


@pytest.fixture(autouse=True)
def ranks_as_threads(monkeypatch):
    lock = threading.Lock()

    def load(folder):  # NumPy parses a header with `ast`, which two threads of Python 3.11.7 cannot do at once
        with lock:
            return analysis.load(folder)

    monkeypatch.setattr(cutting, "load", load)
    monkeypatch.setattr(team, "_MEETING_SECONDS", 0.02)


def on_ranks(size, work):
    """The error of each rank, or None."""
    values, barrier = [None] * size, threading.Barrier(size, timeout=HANG_SECONDS)

    def be(rank):
        def gather(own):
            values[rank] = json.dumps(own)
            barrier.wait()
            gathered = [json.loads(value) for value in values]
            barrier.wait()
            return gathered

        try:
            work(rank, gather)
        except (UserError, OSError) as error:
            return error
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(be, range(size)))


def prepared(size, out, footage="in", **settings):
    config = PrepareConfig.model_validate({"output_path": str(out), "num_parallel_workers": 1, **settings})
    if size == 1:
        return prepare(out.with_name(footage), config)
    return on_ranks(size, lambda rank, gather: prepare_as_rank(out.with_name(footage), config, None, rank, gather))


def written(out):
    """All that `prepare` leaves, but for the scores, which hold clock times, and the order of the digests."""
    files = {path.name: path.read_bytes() for path in out.iterdir() if path.name != "analysis"}
    files["digests.jsonl"] = sorted(files["digests.jsonl"].splitlines())
    return files | {"analysis": sorted(path.relative_to(out) for path in out.glob("analysis/*/[!.]*"))}


def mixed_footage(folder):
    """A long file, a smaller copy of one of its shots, and files of other kinds."""
    a, b, c, d, e, _ = shots()
    film(folder / "long.mp4", a, b, c, d)
    film(folder / "more/copy.mkv", c[:, ::2, ::2])
    film(folder / "more/other.mp4", e)
    (folder / "more/other.txt").write_text("From a file.")
    Image.fromarray(e[0]).save(folder / "still.png")
    Image.fromarray(e[0]).resize((96, 54)).save(folder / "still.jpg")
    (folder / "broken.mp4").write_bytes(b"x" * 99)
    (folder / "gone.mp4").symlink_to("nowhere")
    damaged = bytearray(film(folder / "damaged.mp4", d[::-1], a[::-1], b[::-1]).read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 3000] = bytes(3000)
    (folder / "damaged.mp4").write_bytes(damaged)


def test_three_ranks_write_what_one_does_and_share_a_long_file(tmp_path, monkeypatch):
    mixed_footage(tmp_path / "in")
    monkeypatch.setattr(pieces, "PIECE_FRAMES", 10)
    prepared(1, tmp_path / "one", captions={"caption": "Plain"})
    done, submit = [], analysis.WorkerPool.submit

    def note(pool, name, function, *arguments):
        if function is analysis.measure:
            done.append((pool, name, arguments[0].first))
        return submit(pool, name, function, *arguments)

    monkeypatch.setattr(analysis.WorkerPool, "submit", note)
    assert prepared(3, tmp_path / "three", captions={"caption": "Plain"}) == [None] * 3
    assert written(tmp_path / "three") == written(tmp_path / "one")
    reasons = Counter(row["reason"] for row in rows(tmp_path / "three/dropped.csv"))
    assert reasons == {"duplicate": 2, "unreadable": 3}
    assert sorted(first for _, name, first in done if name == "long.mp4") == list(range(0, 187, 10))
    sharing = {pool for pool, name, _ in done if name == "long.mp4"}
    by_rank = Counter(pool for pool, _, _ in done if pool in sharing).values()
    assert len(by_rank) == 3 and max(by_rank) <= 1.25 * sum(by_rank) / 3


def test_edits_and_work_pass_between_any_numbers_of_ranks(out, monkeypatch):
    prepared(3, out, captions={"caption": "Plain"})
    first, second, _ = rows(out / "train.csv")
    save(out / "train.csv", [first | {"text": "Mine"}, second])
    alone = shutil.copytree(out, out.with_name("alone"))
    monkeypatch.setattr(contents, "file_digest", None)
    monkeypatch.setattr(analysis.WorkerPool, "submit", None)
    prepared(1, alone)
    assert prepared(2, out) == [None] * 2
    assert written(out) == written(alone) and texts(out / "train.csv") == ["Mine", "Plain"]


def test_a_folder_in_format_1_goes_on_on_several_ranks(out):
    shutil.copytree(STORED, out, ignore=shutil.ignore_patterns("replies"), dirs_exist_ok=True)
    assert prepared(2, out) == [None] * 2
    assert texts(out / "train.csv") == ["Mine", "", "", "Added"]


def asking(model, **settings):
    url = f"http://127.0.0.1:{model.server_port}/v1"
    return {"val_fraction": 0, "captions": {"caption_url": url, "caption_model": "vlm", **settings}}


def test_each_clip_is_captioned_once_by_one_of_the_ranks(out, model, monkeypatch):
    from mindone_opensora.preparation.captioner import Captioner

    asked, captions = [], Captioner.captions

    def note(captioner, clips):
        asked.append((len(clips), captioner._config.caption_requests))
        return captions(captioner, clips)

    monkeypatch.setattr(Captioner, "captions", note)
    model.replies = [400]
    prepared(2, out, **asking(model, caption_frames=1, caption_requests=4))
    assert sorted(asked) == [(2, 2), (3, 2)]
    assert sorted(texts(out / "train.csv")) == ["", *["A street."] * 4]
    prepared(3, out, **asking(model, caption_frames=1))
    assert len(model.requests) == 6 and texts(out / "train.csv") == ["A street."] * 5


@pytest.mark.parametrize("name", ["a.txt", "b.txt"])
def test_an_error_on_either_rank_is_the_one_that_a_single_process_gives(out, name):
    for each in ("a.txt", "b.txt"):
        (out.parent / "in" / each).write_text("a café", "gbk" if each == name else "utf-8")
    errors = prepared(2, out)
    with pytest.raises(UserError, match=name) as alone:
        prepared(1, out)
    assert [str(error) for error in errors] == [str(alone.value)] * 2
    assert not list(out.glob("*.csv")) and not list(out.glob(".messages*"))


def endless_unless_full(items, _):
    if items == ["full"]:
        raise OSError(errno.ENOSPC, "No space left on device", "scores")
    while not threading.Event().wait(0.01):
        yield


def test_a_rank_that_fails_calls_the_others_off(tmp_path):
    def work(rank, gather):
        ranks = team.Team(tmp_path, rank, gather)
        if rank:
            return ranks.follow()
        with ranks.leading():
            ranks.map("Working", endless_unless_full, ["endless", "full", "endless"])

    assert [(error.errno, error.filename) for error in on_ranks(3, work)] == [(errno.ENOSPC, "scores")] * 3
    for worker in (thread for thread in threading.enumerate() if thread.name == "share"):
        worker.join(HANG_SECONDS)
        assert not worker.is_alive()


def test_a_long_stage_names_the_ranks_that_are_still_at_work(tmp_path, monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(team, "_PROGRESS_SECONDS", 0)
    expected = "Working: 1 of 2. At work: rank 0."
    monkeypatch.setattr(team.log, "info", lambda text, *values: text % values == expected and said.set())
    monkeypatch.setattr(contents, "stamp", lambda path: path.name == "quick" or said.wait(HANG_SECONDS))

    def work(rank, gather):
        ranks = team.Team(tmp_path, rank, gather)
        if rank:
            return ranks.follow()
        with ranks.leading():
            ranks.each("Working", contents._status, [tmp_path / "slow", tmp_path / "quick"])

    assert on_ranks(2, work) == [None] * 2 and said.is_set()


def test_the_limit_on_clips_holds_for_all_ranks_together(out, monkeypatch):
    monkeypatch.setattr(cutting, "MAX_CLIPS", 4)
    assert ["more than 4 clips" in str(error) for error in prepared(2, out)] == [True] * 2
    with pytest.raises(UserError, match="more than 4 clips"):
        prepared(1, out)


def test_ranks_with_other_options_are_refused(out):
    def work(rank, gather):
        config = PrepareConfig(output_path=str(out), val_fraction=0.2 if rank == 2 else 0.1)
        prepare_as_rank(out.with_name("in"), config, None, rank, gather)

    assert all("options of rank 2 are not" in str(error) for error in on_ranks(3, work))


@pytest.mark.parametrize(("check", "blind"), [("_is_readable", False), ("_digest", None)])
def test_footage_that_a_rank_cannot_read_is_not_taken_for_damaged(out, monkeypatch, check, blind):
    sees = getattr(contents, check)

    def but_not_in_a_share(path):
        return blind if path.name == "b.mp4" and threading.current_thread().name == "share" else sees(path)

    monkeypatch.setattr(contents, check, but_not_in_a_share)
    assert all(f"cannot read {out.parent}/in/b.mp4" in str(error) for error in prepared(2, out))


def test_a_message_that_is_missing_or_changed_is_not_opened(tmp_path):
    path = tmp_path / "mailbox/to-1"
    with pytest.raises(UserError, match="all hosts share"):
        messages.collect(path, "")
    digest = messages.post(path, [1])
    assert messages.collect(path, digest) == [1]
    messages.post(path, [2])
    with pytest.raises(UserError, match="not as its rank wrote it"):
        messages.collect(path, digest)


def test_digests_that_a_stopped_job_has_taken_are_not_taken_again(run, out, monkeypatch):
    read, calls, file_digest = [], count(), contents.file_digest

    def stop_at_the_second(path):
        if next(calls) == 1:
            raise KeyboardInterrupt
        read.append(path.name)
        return file_digest(path)

    monkeypatch.setattr(contents, "file_digest", stop_at_the_second)
    run(status=130)
    prepared(2, out)
    assert read == ["a.mp4", "b.mp4"] and not list(out.glob(".digests*"))


@pytest.fixture
def without_locks(monkeypatch):
    """As between hosts whose file system grants every lock."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_a_second_job_is_kept_out_without_the_file_systems_locks(run, out, monkeypatch, without_locks):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    with lease.holding(out) as check:
        assert "Another job is writing" in run(status=2).err
        check()
    run()


def test_the_lease_of_a_dead_host_runs_out(run, out, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "elsewhere")
        with lease.holding(out):
            left = (out / lease.LEASE_FILE).read_bytes()
    assert b"elsewhere" in left
    (out / lease.LEASE_FILE).write_bytes(left)
    run()


def test_a_job_that_has_lost_its_lease_writes_no_tables(run, out, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)

    def lose_it(*_):
        (out / "taken").write_text("another job's")
        (out / "taken").replace(out / lease.LEASE_FILE)
        for thread in (thread for thread in threading.enumerate() if thread.name.startswith("filelock-lease")):
            thread.join(HANG_SECONDS)

    monkeypatch.setattr(cutting, "prune", lose_it)
    assert "lost its hold" in run(status=2).err and not list(out.glob("*.csv"))


def test_ranks_divide_the_cores_of_their_host():
    bound = [Place("c", 4, "low"), Place("c", 4, "high")]
    places = [*[Place("a", 8, "all")] * 3, Place("b", 8, "all"), *bound, *[Place("d", 1, "all")] * 2]
    assert shares.cores_of(places) == [3, 3, 2, 8, 4, 4, 1, 1]
    assert shares.per_host(places, 5) == [2, 2, 1, 5, 3, 2, 3, 2]


@pytest.mark.parametrize("workers", [[24] * 64, [8, 8, 16], [1, 1]])
def test_files_of_very_different_lengths_are_divided_evenly(workers):
    frames = [*np.random.default_rng(0).lognormal(6, 2, 5000).astype(int).tolist(), 2_000_000, 900_000]
    loads = [Workload(each * 1e6, max(each // 1000, 1)) for each in frames]
    counts = part_counts(loads, len(workers))
    long = [cost for load, parts in zip(loads, counts, strict=True) if parts > 1 for cost in load.divided(parts)]
    short = [load.cost for load, parts in zip(loads, counts, strict=True) if parts == 1]
    seconds = 0
    for costs in (long, short):
        divided = shares.divide(costs, workers)
        assert sorted(number for share in divided for number in share) == list(range(len(costs)))
        seconds += max(sum(costs[n] for n in share) / each for share, each in zip(divided, workers, strict=True))
    assert seconds < 1.06 * sum(load.cost for load in loads) / sum(workers)
