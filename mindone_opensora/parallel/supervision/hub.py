"""Hears all nodes and watchers, and alone decides when an attempt ends and whether another follows."""

import logging
import signal
import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mindone_opensora.base.errors import listing
from mindone_opensora.parallel.supervision import verdict
from mindone_opensora.parallel.supervision.messages import NodeReport, Order, RankReport
from mindone_opensora.parallel.supervision.roll import SILENT_SECONDS, Roll
from mindone_opensora.parallel.supervision.verdict import Failure

log = logging.getLogger(__name__)

_SHORT_WAIT = 10  # seconds
_ORDERLY_SECONDS = 30  # for ranks that end together, to finish their files and their messages
_SHOWN_STACKS = 3
_STOPPED = [128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)]


class Rules(NamedTuple):
    nodes: int  # that run launch.sh
    ranks: int
    max_restarts: int
    stuck_after: int
    host_timeout: int
    launcher: str


@dataclass
class _Attempt:
    number: int
    roll: Roll
    action: Literal["run", "wait", "end", "leave"] = "run"
    seconds: float = 0  # since the action changed
    failure: Failure | None = None
    news: list[str] = field(default_factory=list)
    asked_seconds: float = 0  # since a rank got a signal to stop
    broken_seconds: float = 0  # since a launcher failed


class Hub:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.job = rules, uuid.uuid4().hex
        self.attempt = _Attempt(0, Roll(rules.ranks, rules.stuck_after))
        self._now = 0.0
        self._nodes: dict[int, NodeReport] = {}
        self._heard_at: dict[int, float] = {}
        self._is_stopping = False
        self._checkpoint = ""
        self._failures: list[object] = []  # since that checkpoint

    @property
    def is_done(self) -> bool:
        """Whether the other nodes know how the job has ended, or cannot be told."""
        waiting = sum(not node.has_left for node in self._nodes.values())
        return self.attempt.action == "leave" and (waiting <= 1 or self.attempt.seconds > SILENT_SECONDS)

    def hear(self, report: RankReport | NodeReport) -> Order | None:
        """Another job's processes get no answer."""
        if not (self._hear_rank(report) if isinstance(report, RankReport) else self._hear_node(report)):
            return None
        attempt, failure = self.attempt, self.attempt.failure
        order = Order(job=self.job, attempt=attempt.number, action=attempt.action, has_failed=bool(failure))
        if isinstance(report, NodeReport):
            order.news = attempt.news
        elif failure:
            order.wants_stack = report.rank in failure.stacks[:_SHOWN_STACKS]
        return order

    def tick(self, seconds: float) -> None:
        self._now += seconds
        self.attempt.seconds += seconds
        # mpirun's hosts have only their watchers to speak for them.
        present = (node.node_id for n, node in self._nodes.items() if self._now - self._heard_at[n] < SILENT_SECONDS)
        self.attempt.roll.tick(seconds, set(present) if self.rules.launcher == "msrun" else None)
        if self.attempt.action == "run":
            self._watch(seconds)
        if self.attempt.action == "wait" and not self._needs_time():
            self._explain()
        if self.attempt.action == "end":
            self._decide()

    def _hear_node(self, report: NodeReport) -> bool:
        known = self._nodes.get(report.node)
        if report.job not in ("", self.job) or not 0 <= report.node < self.rules.nodes:
            return False
        if known and known.node_id != report.node_id:
            is_replaced = self._now - self._heard_at[report.node] > _SHORT_WAIT and report.attempt < 0
            if not is_replaced or known.has_left or self.attempt.action == "leave":
                return False
            self._fail(Failure(f"Node {report.node} has been started anew."))
        self._nodes[report.node], self._heard_at[report.node] = report, self._now
        was_signalled = report.status in _STOPPED  # mpirun's status is that of the first rank to end
        self._is_stopping |= report.is_stopping or (was_signalled and not self.attempt.roll.had_outage)
        return True

    def _hear_rank(self, report: RankReport) -> bool:
        if all(node.node_id != report.node_id for node in self._nodes.values()):
            return False
        if report.attempt == self.attempt.number:
            report.was_asked_to_stop &= not self.attempt.roll.had_outage
            self.attempt.roll.hear(report)
            # When one rank ends, mpirun at once sends the others the signal that would ask them to stop.
            may_follow = self.rules.launcher == "mpirun" and report.was_asked_to_stop and not report.pulse.outcome
            if report.is_gone and not may_follow and (failure := verdict.failure_of(report)):
                self._fail(failure)
        return True

    def _turn_to(self, action: Literal["wait", "end", "leave"]) -> None:
        self.attempt.action, self.attempt.seconds = action, 0

    def _fail(self, failure: Failure) -> None:
        """The first failure is the cause, unless word of a user's mistake has only been slower than its effects."""
        attempt, first = self.attempt, self.attempt.failure
        if attempt.action == "run":
            attempt.failure = failure._replace(likeness=None) if attempt.roll.had_outage else failure
            self._is_stopping |= failure.is_a_stop
            self._turn_to("wait")
        elif failure.would_repeat and first and first.likeness and not first.stacks and attempt.action != "leave":
            attempt.failure = failure
            attempt.news += [f"error: {failure.text}"] if attempt.news else []

    def _statuses(self) -> dict[int, int]:
        """Of the nodes that have ended this attempt."""
        current = (node for node in self._nodes.values() if node.attempt == self.attempt.number)
        return {node.node: node.status for node in current if node.status is not None}

    def _has_vanished(self, node: int) -> bool:
        if node not in self._nodes:  # without restarts it does not wait for the hub
            return not self.rules.max_restarts or self._now > self.rules.host_timeout
        return self._now - self._heard_at[node] > max(self.rules.stuck_after, _ORDERLY_SECONDS)

    def _watch(self, seconds: float) -> None:
        attempt, rules, statuses, roll = self.attempt, self.rules, self._statuses(), self.attempt.roll
        asked = [report for report in roll.reports if report.was_asked_to_stop]
        attempt.asked_seconds += seconds * bool(asked)
        self._is_stopping |= attempt.asked_seconds > _SHORT_WAIT or (bool(asked) and rules.launcher == "msrun")
        failure = verdict.judge(roll.ranks.values(), rules.ranks, rules.stuck_after)
        failure = failure or verdict.judge_after_outage(roll.living, roll.since_outage, rules.stuck_after)
        if failure and rules.stuck_after:
            self._fail(failure)
        elif failed := [node for node, status in statuses.items() if status]:
            attempt.broken_seconds += seconds
            if attempt.broken_seconds > SILENT_SECONDS or not roll.living:  # its watchers know more
                text = f"{rules.launcher} has ended with status {statuses[failed[0]]} on node {failed[0]}."
                self._fail(Failure(text, "launcher", is_a_stop=len(asked) == rules.ranks))
        elif statuses and all(node in statuses or self._has_vanished(node) for node in range(rules.nodes)):
            self._turn_to("leave")
        else:
            roll.say_what_is_due()

    def _needs_time(self) -> bool:
        """For stacks to arrive, and for ranks and launchers that are ending in good order."""
        attempt, failure, roll = self.attempt, self.attempt.failure, self.attempt.roll
        have_ended = len(self._statuses()) == len(self._nodes)
        if failure and (failure.would_repeat or failure.is_a_stop):
            may_save = failure.is_a_stop and any(report.work and report.pulse.checkpoints for report in roll.heard)
            may_save &= all(report.pulse.outcome for report in roll.reports if report.is_gone)  # it needs every rank
            return not have_ended and attempt.seconds < max(_ORDERLY_SECONDS, may_save * self.rules.host_timeout)
        if failure and failure.stacks:
            return attempt.seconds < _SHORT_WAIT and not all(report.stack for report in self._shown())
        is_ending = self.rules.launcher == "mpirun" and bool(failure and failure.likeness)  # its status is needed
        return is_ending and not have_ended and attempt.seconds < _SHORT_WAIT

    def _shown(self) -> list[RankReport]:
        ranks = self.attempt.failure.stacks if self.attempt.failure else ()
        return [self.attempt.roll.ranks[rank].report for rank in ranks[:_SHOWN_STACKS]]

    def _explain(self) -> None:
        attempt = self.attempt
        if attempt.failure and (attempt.failure.stacks or not self._is_stopping):
            stacks = [f"The stack of rank {each.rank}, innermost call last:\n{each.stack}" for each in self._shown()]
            attempt.news.append("\n".join([f"error: {attempt.failure.text}", *stacks]))
        self._turn_to("end")

    def _reason_to_give_up(self) -> str | None:
        """An empty one needs no mention."""
        attempt, most = self.attempt, self.rules.max_restarts
        if not most or list(self._statuses().values()) == [0] * self.rules.nodes:
            return ""
        if self._is_stopping:
            return "it was asked to stop"
        if attempt.failure and attempt.failure.would_repeat:
            return "the error would repeat"
        if attempt.number >= most:
            return f"--max_restarts is {most}"
        return next((f"node {node.node} has left" for node in self._nodes.values() if node.has_left), None)

    def _has_failed_so_before(self) -> bool:
        found = [report.checkpoint for report in self.attempt.roll.reports if report.checkpoint]
        if (newest := max(found, default=self._checkpoint)) != self._checkpoint:
            self._checkpoint, self._failures = newest, []
        likeness = self.attempt.failure and self.attempt.failure.likeness
        self._failures.append(likeness)
        return likeness is not None and likeness in self._failures[:-1]

    def _decide(self) -> None:
        """No attempt begins until every process of the last is known to be gone."""
        attempt, rules, reason = self.attempt, self.rules, self._reason_to_give_up()
        if reason is None:
            nodes = [f"node {node}" for node in range(rules.nodes) if node not in self._statuses()]
            ranks = [f"rank {report.rank}" for report in attempt.roll.living]
            patience = rules.host_timeout if nodes or rules.launcher == "mpirun" else _SHORT_WAIT
            if attempt.seconds < (patience if nodes or ranks else SILENT_SECONDS):
                if attempt.seconds > _SHORT_WAIT and not any(text.startswith("Waiting") for text in attempt.news):
                    attempt.news.append(f"Waiting up to {patience} s to hear from {listing(nodes or ranks)}.")
                return
            if nodes:
                reason = f"{listing(nodes)} did not answer in {rules.host_timeout} s (--host_timeout)"
            elif self._has_failed_so_before():
                reason = "it has failed in this way before, and has saved nothing since"
        if reason is None:
            self.attempt = _Attempt(attempt.number + 1, Roll(rules.ranks, rules.stuck_after))
            return
        attempt.news += [f"The job is not restarted, because {reason}."] if reason else []
        self._turn_to("leave")
