"""The hub's decisions under default limits, on a made-up clock, for two nodes of two ranks."""

import pytest

from mindone_opensora.base.pulse import Pulse
from mindone_opensora.parallel.supervision.hub import Hub, Rules
from mindone_opensora.parallel.supervision.messages import NodeReport, RankReport

WAITS = {"place": "device", "is_meeting": True, "meetings": 8, "launches": 0}


class Cluster:
    """Every rank is silent from the start, and waits in an exchange unless it is told otherwise."""

    def __init__(self, launcher="msrun", max_restarts=2):
        self.hub = Hub(Rules(2 if launcher == "msrun" else 1, 4, max_restarts, 60, 600, launcher))
        self.nodes = [NodeReport(node_id=f"node{n}", node=n, attempt=0) for n in range(self.hub.rules.nodes)]
        self.cut_off = set()
        self.begin(0)

    def begin(self, attempt):
        self.ranks = []
        for rank in range(4):
            node = self.nodes[rank // 2 % len(self.nodes)]
            node.attempt, node.status = attempt, None
            pulse = Pulse(usual_seconds=2, expected_seconds=2, checkpoints="*")
            place = {"node_id": node.node_id, "host": f"host{rank // 2}", "process": 1, "stack": f"stack {rank}"}
            self.ranks.append(RankReport(attempt=attempt, rank=rank, pulse=pulse, **place))
            self.set(rank, **WAITS)

    def set(self, rank, **values):
        report = self.ranks[rank]
        for name, value in values.items():
            setattr(report if name in RankReport.model_fields else report.pulse, name, value)

    def works(self, rank, **values):
        self.set(rank, **{"is_meeting": False, "meetings": 7, "launches": 1, **values})

    def run(self, seconds, busy=()):
        """Return the second in which the hub's order changed, or None."""
        before = self.hub.attempt.number, self.hub.attempt.action
        for second in range(seconds):
            for node in self.nodes:
                if node.node not in self.cut_off:
                    self.hub.hear(node.model_copy())
            for report in self.ranks:
                report.quiet_seconds += not report.is_stopped
                report.idle_seconds += not report.is_stopped and report.rank not in busy
                if report.rank // 2 not in self.cut_off:
                    self.hub.hear(report.model_copy())
            self.hub.tick(1)
            if (self.hub.attempt.number, self.hub.attempt.action) != before:
                return second
        return None

    def end_all(self, status=1, checkpoint="step-1"):
        for rank in range(4):
            self.set(rank, is_gone=True, checkpoint=checkpoint)
        for node in self.nodes:
            node.status = status

    def restarts(self, **ending):
        number = self.hub.attempt.number
        self.run(1)
        self.end_all(**ending)
        while self.hub.attempt.action != "leave" and self.hub.attempt.number == number:
            assert self.run(100) is not None
        if self.hub.attempt.number > number:
            self.begin(number + 1)
        return self.hub.attempt.number > number

    @property
    def news(self):
        return "\n".join(self.hub.attempt.news)


@pytest.mark.parametrize(
    ("state", "seconds"),
    [
        ({"is_stopped": True, "work": "Compiling"}, 120),
        ({"place": "own code"}, 120),
        ({"place": "own code", "expected_seconds": None, "load": 9}, 120),
        ({"place": "device"}, 120),
        ({"place": "helpers"}, 700),
        ({"place": "own code", "usual_seconds": None}, 700),
        ({"place": "own code", "work": "Validating"}, 1900),
    ],
)
def test_the_culprit_is_named_and_not_those_that_wait_for_it(state, seconds):
    cluster = Cluster()
    cluster.works(2, **state)
    assert seconds / 3 < cluster.run(seconds)
    assert cluster.news.startswith("error: Rank 2 (process 1 on host1) is stuck") and cluster.news.endswith("stack 2")


def test_a_rank_that_has_launched_less_is_behind_those_in_a_graphs_collective():
    cluster = Cluster()
    for rank in range(4):
        cluster.works(rank, launches=1 if rank == 3 else 2)
    assert cluster.run(120) and "Rank 3 (" in cluster.news


def test_no_rank_is_blamed_if_all_wait_at_one_point():
    cluster = Cluster()
    assert cluster.run(120) and "All ranks wait at the same point" in cluster.news


@pytest.mark.parametrize(
    ("state", "seconds", "computes"),
    [
        ({"work": "Compiling the training step", "place": "own code"}, 2000, True),
        ({"work": "Waiting for the storage", "place": "own code"}, 2000, False),
        ({"place": "compiler"}, 2000, True),
        ({"usual_seconds": None, "place": "own code"}, 2000, True),  # as when it fills a cache
        ({"expected_seconds": None}, 2000, True),  # a bucket that has not been timed
        ({"expected_seconds": 200}, 900, False),
        ({"usual_seconds": 100, "place": "own code"}, 450, False),
        ({"load": 8}, 450, True),
        ({"place": "helpers"}, 550, False),
    ],
)
def test_a_slow_rank_with_a_reason_is_left_alone(state, seconds, computes):
    cluster = Cluster()
    cluster.works(2, **state)
    assert cluster.run(seconds, busy=[2] * computes) is None


@pytest.mark.parametrize("watchers_too", [False, True])
def test_a_job_may_be_suspended_as_a_whole_and_wake_rank_by_rank(watchers_too):
    cluster = Cluster("mpirun")
    cluster.run(2)
    for rank in range(4):
        cluster.set(rank, is_stopped=True)
    cluster.cut_off = {0, 1} if watchers_too else set()
    assert cluster.run(1000) is None
    cluster.cut_off -= {0}
    cluster.set(0, is_stopped=False, quiet_seconds=0)
    assert cluster.run(40) is None


def test_a_watcher_that_dies_raises_no_alarm():
    cluster = Cluster()
    cluster.run(2)
    del cluster.ranks[3]
    assert cluster.run(1000) is None


@pytest.mark.parametrize("launcher", ["msrun", "mpirun"])
def test_no_attempt_begins_before_a_host_that_was_cut_off_has_ended_the_last(launcher):
    cluster = Cluster(launcher)
    cluster.run(2)
    cluster.cut_off = {1}
    assert cluster.run(120) and "Ranks 2 (process 1 on host1), 3" in cluster.news and "reached" in cluster.news
    cluster.end_all()
    assert cluster.run(400) is None
    cluster.cut_off = set()
    assert cluster.restarts()


@pytest.mark.parametrize("aftermath", [{}, {"is_gone": True, "was_asked_to_stop": True}])
def test_a_hang_or_mindspores_sigterm_after_a_short_outage_brings_a_restart_every_time(aftermath):
    cluster = Cluster()
    for _ in range(2):
        cluster.works(2, expected_seconds=None)
        cluster.run(2)
        cluster.cut_off = {1}
        assert cluster.run(50) is None
        cluster.cut_off = set()
        cluster.set(2, **aftermath)
        assert cluster.run(70) is not None and cluster.restarts()


def test_a_node_that_stays_away_ends_the_job_and_a_new_one_may_take_its_place():
    for is_replaced in (False, True):
        cluster = Cluster()
        cluster.run(2)
        cluster.cut_off = {1}
        cluster.run(120)
        cluster.end_all()
        if is_replaced:
            assert cluster.hub.hear(NodeReport(node_id="new", node=1)).action == "end"
            cluster.hub.hear(NodeReport(node_id="new", node=1, attempt=0, status=1))
        assert cluster.run(700) is not None
        assert cluster.hub.attempt.number == is_replaced
        assert is_replaced or "node 1 did not answer in 600 s" in cluster.news


def test_another_jobs_nodes_and_ranks_get_no_answer():
    cluster = Cluster()
    cluster.run(1)
    strangers = [NodeReport(node_id="other", node=1), cluster.nodes[1].model_copy(update={"job": "other"})]
    strangers.append(cluster.ranks[0].model_copy(update={"node_id": "other", "is_gone": True}))
    assert [cluster.hub.hear(report) for report in strangers] == [None] * 3 and cluster.run(5) is None


@pytest.mark.parametrize(("checkpoints", "expected"), [("aa", [True, False]), ("abc", [True, True, False])])
def test_the_same_failure_needs_a_new_checkpoint_and_restarts_are_counted(checkpoints, expected):
    cluster, restarted = Cluster(), []
    for checkpoint in checkpoints:
        cluster.set(1, is_gone=True)
        restarted.append(cluster.restarts(checkpoint=checkpoint))
    assert restarted == expected


@pytest.mark.parametrize(("launches", "expected"), [((9, 9), [True, False]), ((9, 5), [True, True])])
def test_a_command_without_checkpoints_is_restarted_unless_it_fails_at_the_same_point(launches, expected):
    cluster, restarted = Cluster(), []
    for count in launches:
        cluster.set(1, is_gone=True, checkpoints="", launches=count)
        restarted.append(cluster.restarts(checkpoint=None))
    assert restarted == expected


@pytest.mark.parametrize(("status", "expected"), [(137, True), (143, False)])
def test_mpiruns_own_signals_are_told_from_a_request_to_stop(status, expected):
    cluster = Cluster("mpirun")
    cluster.set(0, is_gone=True, was_asked_to_stop=True)
    cluster.run(1)
    cluster.set(1, is_gone=True)
    assert cluster.restarts(status=status) == expected


def test_a_users_mistake_is_final_even_if_its_effects_are_heard_first():
    cluster = Cluster()
    cluster.set(0, is_gone=True)
    cluster.run(1)
    cluster.set(1, is_gone=True, outcome="refused", error="No captions.")
    assert not cluster.restarts() and "No captions." in cluster.news


def test_a_rank_that_hangs_after_its_error_ends_the_job():
    cluster = Cluster()
    cluster.works(1, outcome="failed", error="RuntimeError.", usual_seconds=None)
    assert cluster.run(120) and "Rank 1 (process 1 on host0) failed: RuntimeError." in cluster.news


@pytest.mark.parametrize(("outcome", "seconds"), [("stopped", 600), ("", 30)])
def test_after_a_stop_others_may_finish_a_save_unless_the_signal_killed_a_rank(outcome, seconds):
    cluster = Cluster()
    cluster.works(3, work="Saving a checkpoint")
    cluster.set(0, is_gone=True, was_asked_to_stop=True, outcome=outcome)
    cluster.run(1)
    assert cluster.run(3000) == pytest.approx(seconds, abs=3)
