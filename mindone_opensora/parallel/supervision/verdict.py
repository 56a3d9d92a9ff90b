"""Decides from the watchers' reports whether a job is stuck, and which rank is at fault.

A false alarm costs more than a late one. So the short limit holds only in steps whose usual time is known.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mindone_opensora.base.errors import listing
from mindone_opensora.base.pulse import is_a_wait
from mindone_opensora.parallel.supervision.messages import RankReport

_USUAL_STEPS = 5
_PATIENT, _VERY_PATIENT = 10, 30  # times the short limit


@dataclass
class Seen:
    """The seconds count only while some other rank runs, since the whole job may be suspended."""

    report: RankReport
    is_heard: bool = True
    lost_seconds: float = 0
    stopped_seconds: float = 0


class Failure(NamedTuple):
    text: str
    likeness: object = None  # equal for the same failure; None for one that says nothing about the next attempt
    stacks: tuple[int, ...] = ()  # the ranks whose stacks explain it
    would_repeat: bool = False
    is_a_stop: bool = False


def named(reports: Collection[RankReport]) -> str:
    names = [f"{report.rank} (process {report.process} on {report.host})" for report in reports]
    return f"Rank{'s' * (len(names) > 1)} {listing(names, 8)}"


def _short_limit(report: RankReport, stuck_after: int) -> float:
    return max(stuck_after, _USUAL_STEPS * (report.pulse.usual_seconds or 0))


def is_late(report: RankReport, stuck_after: int) -> bool:
    """Whether the rank has been silent for so long that its stack must tell why."""
    if report.work:
        return not is_a_wait(report.work) and report.idle_seconds >= _VERY_PATIENT * stuck_after
    if report.pulse.usual_seconds is None:
        return report.idle_seconds >= _PATIENT * stuck_after
    return report.quiet_seconds >= _short_limit(report, stuck_after)


def _has_no_excuse(report: RankReport, stuck_after: int) -> bool:
    """Whether nothing of its own explains the silence. It may still be waiting for another rank."""
    pulse, limit = report.pulse, _short_limit(report, stuck_after)
    if not is_late(report, stuck_after) or report.place in ("", "compiler"):
        return False
    if pulse.usual_seconds is None or pulse.is_meeting or report.work:
        return True
    if report.place == "helpers":
        return report.quiet_seconds >= _PATIENT * limit
    if pulse.expected_seconds is None:
        return report.idle_seconds >= _PATIENT * limit
    return report.quiet_seconds >= max(limit, _USUAL_STEPS * pulse.expected_seconds) * report.load


def _behind(reports: list[RankReport]) -> list[RankReport]:
    """Those that have not reached the collective in which the others wait."""
    if elsewhere := [report for report in reports if report.place != "device" and not report.pulse.is_meeting]:
        return elsewhere
    in_steps = all(report.pulse.usual_seconds is not None for report in reports)  # otherwise their shares differ
    places = [(report.pulse.meetings, report.pulse.launches * in_steps) for report in reports]
    last = [report for report, place in zip(reports, places, strict=True) if place == min(places)]
    return last if len(last) < len(reports) or len(reports) == 1 else []


def _stuck(culprits: list[RankReport], how: str) -> Failure:
    ranks = tuple(report.rank for report in culprits)
    innermost = culprits[0].stack.rpartition("\n")[2].partition(", line")[0]
    text = f"{named(culprits)} {'are' if ranks[1:] else 'is'} stuck: {how}."
    return Failure(text, ("stuck", ranks, innermost), ranks)


def _silence(report: RankReport) -> str:
    usual = report.pulse.usual_seconds
    pace = "" if usual is None else f", where a step takes {usual:.2g} s"
    seconds = report.idle_seconds if usual is None or report.work else report.quiet_seconds
    return f"no sign of life for {seconds:.0f} s{pace}"


def judge(ranks: Collection[Seen], count: int, stuck_after: int) -> Failure | None:
    """`ranks` are those of the job's `count` that have a watcher."""
    living = sorted((seen for seen in ranks if not seen.report.is_gone), key=lambda seen: seen.report.rank)
    if frozen := [seen.report for seen in living if seen.stopped_seconds >= stuck_after]:
        return _stuck(frozen, f"stopped by a signal or a debugger for {stuck_after} s, while other ranks run")
    lost = [seen.report for seen in living if seen.lost_seconds >= stuck_after]
    reports = [seen.report for seen in living if seen.is_heard and not seen.report.is_stopped]
    if lost and all(report.quiet_seconds >= stuck_after / 2 for report in reports):
        return Failure(f"{named(lost)} could not be reached for {stuck_after} s. A host or its link is down.")
    for report in reports:  # MindSpore may hang as it shuts down
        is_over = report.pulse.outcome in ("failed", "refused") and not report.work
        if is_over and report.quiet_seconds >= stuck_after:
            return failure_of(report)
    alone = [report for report in reports if report.place == "own code" and not report.pulse.is_meeting]
    if hung := [report for report in alone if is_late(report, stuck_after)]:
        return _stuck(hung, _silence(hung[0]))
    if len(ranks) < count or len(reports) < len(living) or not reports:
        return None
    if not all(_has_no_excuse(report, stuck_after) for report in reports):
        return None
    if behind := _behind(reports):
        return _stuck(behind, _silence(behind[0]))
    text = f"All ranks wait at the same point, with {_silence(reports[0])}. A link or a card may be at fault."
    return Failure(text, "all wait", (reports[0].rank,))


def judge_after_outage(reports: Collection[RankReport], seconds: float, stuck_after: int) -> Failure | None:
    """Contact has been back for so many `seconds`. A step of unknown length is now no excuse."""
    if reports and seconds >= stuck_after:
        in_steps = all(report.pulse.usual_seconds is not None and not report.work for report in reports)
        if in_steps and all(report.quiet_seconds > seconds for report in reports):
            return Failure(f"A host was out of reach, and no rank has moved in the {seconds:.0f} s since it returned.")
    return None


def failure_of(report: RankReport) -> Failure | None:
    """Of a rank that has ended."""
    pulse, name = report.pulse, named([report])
    # Commands without checkpoints go on where they ended, so one that fails again at the same point has gained nothing.
    point = () if pulse.checkpoints else (pulse.launches, pulse.meetings * (pulse.outcome != "failed"))
    if pulse.outcome == "stopped" or (report.was_asked_to_stop and not pulse.outcome):
        return Failure(f"{name} was asked to stop.", is_a_stop=True)
    if pulse.outcome == "refused":
        return Failure(f"{name} failed: {pulse.error}", would_repeat=True)
    if pulse.outcome == "failed":
        return Failure(f"{name} failed: {pulse.error}", (pulse.error, point))
    if pulse.outcome == "abandoned":
        return Failure(f"{name} has lost MindSpore's scheduler.", ("abandoned", point))
    return None if pulse.outcome else Failure(f"{name} was killed, or has crashed.", ("killed", report.rank, point))
