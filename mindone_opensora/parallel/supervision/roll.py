"""The newest report on each rank of an attempt, and for how long each has been stopped or out of reach."""

import logging
import math
from collections.abc import Collection

from mindone_opensora.base.errors import listing
from mindone_opensora.parallel.supervision.messages import RankReport
from mindone_opensora.parallel.supervision.verdict import Seen, named

log = logging.getLogger(__name__)

SILENT_SECONDS = 5  # after which a sender no longer counts as present
_MINUTE = 60


class Roll:
    def __init__(self, count: int, stuck_after: int) -> None:
        self.count, self.stuck_after = count, stuck_after
        self.ranks: dict[int, Seen] = {}
        self._unheard_seconds: dict[int, float] = {}
        self._stepping_seconds = self._told_of_wait = 0.0
        self._has_counted = False
        self.since_outage = math.inf  # seconds since a host was last out of reach

    @property
    def reports(self) -> list[RankReport]:
        return [seen.report for _, seen in sorted(self.ranks.items())]

    @property
    def living(self) -> list[RankReport]:
        return [report for report in self.reports if not report.is_gone]

    @property
    def heard(self) -> list[RankReport]:
        return [report for report in self.living if self._unheard_seconds[report.rank] < SILENT_SECONDS]

    @property
    def had_outage(self) -> bool:
        """Lately. MindSpore may then end ranks by SIGTERM, or leave them waiting for good."""
        return self.since_outage < 10 * max(self.stuck_after, _MINUTE)

    def hear(self, report: RankReport) -> None:
        self.ranks.setdefault(report.rank, Seen(report)).report = report
        self._unheard_seconds[report.rank] = 0

    def tick(self, seconds: float, present_nodes: Collection[str] | None) -> None:
        """A silent watcher has only died itself if its node answers, or without nodes, another watcher of its host."""
        hosts = {report.host for report in self.heard}
        counted = seconds if any(not report.is_stopped for report in self.heard) else 0
        for rank, seen in self.ranks.items():
            self._unheard_seconds[rank] += seconds
            seen.is_heard = self._unheard_seconds[rank] < SILENT_SECONDS
            is_reachable = seen.is_heard or (
                seen.report.host in hosts if present_nodes is None else seen.report.node_id in present_nodes
            )
            seen.lost_seconds = 0 if is_reachable else seen.lost_seconds + counted
            seen.stopped_seconds = seen.stopped_seconds + counted if seen.report.is_stopped else 0
        is_out = any(self.ranks[report.rank].lost_seconds > 2 * SILENT_SECONDS for report in self.living)
        self.since_outage = 0 if is_out else self.since_outage + seconds
        self._stepping_seconds += seconds * any(
            seen.report.pulse.usual_seconds is not None for seen in self.ranks.values()
        )

    def say_what_is_due(self) -> None:
        """Say once who is not watched, and who is at work whenever the others' wait has doubled."""
        if self._stepping_seconds > _MINUTE and not self._has_counted:
            self._has_counted = True
            if missing := [str(rank) for rank in range(self.count) if rank not in self.ranks]:
                log.info("\nwarning: Nothing comes by UDP from rank %s, so a hang may go unnoticed.", listing(missing))
        heard = self.heard
        waited = max((report.quiet_seconds for report in heard if report.pulse.is_meeting), default=0)
        working = [report for report in heard if report.work and not report.pulse.is_meeting]
        if waited < self._told_of_wait:
            self._told_of_wait = 0
        elif working and waited >= max(self.stuck_after or _MINUTE, 2 * self._told_of_wait):
            self._told_of_wait = waited
            log.info("\nRanks have waited %.0f s. %s is at work: %s...", waited, named(working[:1]), working[0].work)
