"""Records a MindSpore profile of a few steps."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from mindone_opensora.backend import device
from mindone_opensora.base import pulse

log = logging.getLogger(__name__)

Step = TypeVar("Step")
SKIPPED_STEPS, RECORDED_STEPS = 2, 2  # the first ones compile and fill the loader's queue


def profiled(steps: Iterable[Step], count: int, folder: Path) -> Iterator[Step]:
    """Yields the `count` steps, and records the work that the caller does on a few of them."""
    from mindspore.profiler import ProfilerActivity, profile, tensorboard_trace_handler  # slow to import

    activities = [ProfilerActivity.CPU]
    if device.current() == "Ascend":
        activities.append(ProfilerActivity.NPU)
    remaining = iter(steps)
    yield from islice(remaining, min(SKIPPED_STEPS, count - 1))
    handler = tensorboard_trace_handler(str(folder))
    with pulse.working("Recording a profile"), profile(activities=activities, on_trace_ready=handler) as recording:
        yield from islice(remaining, RECORDED_STEPS)
        recording.step()
    log.info("Wrote a profile to %s", folder)
    yield from remaining
