"""Serves a run's prompts in batches, in place of the loader of clips."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.source import BadClip
from mindone_opensora.modeling.request import SampleRequest
from mindone_opensora.training.cached import StoredTexts
from mindone_opensora.training.prompt_sets import PromptSet

log = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 10


@dataclass(frozen=True)
class PromptBatch(LoadedBatch):
    requests: Sequence[SampleRequest] = ()


class PromptLoader:
    """`with_files` completes a request, and may read its clip. If that fails, the next row takes its place."""

    def __init__(
        self, prompts: PromptSet, texts: StoredTexts, with_files: Callable[[SampleRequest], SampleRequest], ahead: int
    ) -> None:
        self.prompts, self.texts, self.ahead = prompts, texts, ahead
        self._request = cache(lambda row: with_files(prompts.requests[row]))
        self._waiting: deque[MicroBatch] = deque()

    def _usable(self, planned: int, failed: dict[str, str]) -> int:
        for row in (each % len(self.prompts) for each in range(planned, planned + _MOST_FAILURES_IN_A_ROW)):
            if (name := self.prompts.names[row]) not in failed:
                try:
                    self._request(row)
                    return row
                except BadClip as error:
                    log.warning("Replacing %s: %s.", printable(name), printable(error.reason))
                    failed[name] = error.reason
        raise UserError(f"Too many clips cannot be read, up to {name!r} ({failed[name]}).", "`scan` finds bad files.")

    def load_without(self, micro: MicroBatch, failed: dict[str, str]) -> PromptBatch:
        failed = dict(failed)
        rows = tuple(self._usable(row, failed) for row in micro.clips)
        names, captions = ([each[row] for row in rows] for each in (self.prompts.names, self.prompts.captions))
        return PromptBatch(
            micro=micro,
            clips=rows,
            names=names,
            captions=captions,
            fps=np.zeros(len(rows), np.float32),
            text=list(map(self.texts.read, captions)),
            failures=list(failed.items()),
            requests=list(map(self._request, rows)),
        )

    def load(self, micro_batches: Iterable[MicroBatch]) -> Iterator[PromptBatch]:
        planned = iter(micro_batches)
        self._waiting = deque(islice(planned, self.ahead + 1))
        while self._waiting:
            yield self.load_without(self._waiting.popleft(), {})
            self._waiting.extend(islice(planned, 1))

    def upcoming(self) -> Iterator[PromptBatch]:
        """Yield the batches that follow the latest, up to `ahead` of them."""
        return (self.load_without(micro, {}) for micro in list(self._waiting))
