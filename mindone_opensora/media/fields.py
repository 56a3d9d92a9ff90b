"""Interlaced video: which frames hold two moments, by FFmpeg's `idet`, and the earlier one alone, by its `bwdif`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext

_VOTES = {"tff": 1, "bff": 1, "progressive": -1}  # a frame with little motion has none of these verdicts
_NEIGHBOURS = 12  # on each side, whose votes count for a frame
_CUT = 2  # frames that seem progressive because they lie at a cut


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _graph_for(frame: av.VideoFrame) -> tuple[Graph, FilterContext]:
    graph = Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1",
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    return graph, source


def _ready(sink: FilterContext) -> Iterator[av.VideoFrame]:
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield sink.pull()  # type: ignore[misc]


def _votes(frames: Iterator[av.VideoFrame]) -> list[int]:
    """For flagged frames of one layout. Their times are overwritten."""
    first = next(frames)
    graph, source = _graph_for(first)
    split = graph.add("split", str(len(_VOTES)))
    graph.link_nodes(source, graph.add("idet"), split)
    sinks = {verdict: graph.add("buffersink") for verdict in _VOTES}
    for output, (verdict, sink) in enumerate(sinks.items()):  # PyAV 17 cannot read a frame's metadata
        chosen = graph.add("metadata", mode="select", key="lavfi.idet.single.current_frame", value=verdict)
        split.link_to(chosen, output)
        chosen.link_to(sink)
    votes: list[int] = []
    for frame in chain([first], frames, [None]):
        if frame is not None:
            frame.pts = len(votes)
            votes.append(0)
        graph.push(frame)
        for verdict, sink in sinks.items():
            for judged in _ready(sink):
                votes[judged.pts or 0] = _VOTES[verdict]
    return votes


def combed_frames(frames: Iterable[av.VideoFrame]) -> np.ndarray:
    """Tell for each frame whether it needs deinterlacing.

    Cameras flag progressive pictures too, so a flag is believed unless the motion around its frame contradicts it.
    """
    combed: list[bool] = []
    for (is_flagged, _), run in groupby(frames, lambda frame: (frame.interlaced_frame, _layout(frame))):
        if is_flagged:
            votes = np.array(_votes(run))
            nearby = np.convolve(votes, np.ones(2 * _NEIGHBOURS + 1))[_NEIGHBOURS:-_NEIGHBOURS]
            in_doubt = (votes > 0) | (votes.sum() >= -_CUT)
            combed += np.where(abs(nearby) > _CUT, nearby > 0, in_doubt).tolist()
        else:
            combed += (False for _ in run)
    return np.array(combed, bool)


def _earlier_field(frame: av.VideoFrame, before: av.VideoFrame | None, after: av.VideoFrame | None) -> av.VideoFrame:
    # A graph of its own makes the result independent of where reading began.
    before, after = (other if other and _layout(other) == _layout(frame) else None for other in (before, after))
    graph, source = _graph_for(frame)
    sink = graph.add("buffersink")
    graph.link_nodes(source, graph.add("bwdif", mode="send_frame"), sink)
    for given in (*filter(None, (before, frame, after)), None):
        graph.push(given)
    return list(_ready(sink))[1 if before else 0]


def deinterlaced(
    read: Callable[[Sequence[int]], Iterator[av.VideoFrame]], indices: Sequence[int], combed: np.ndarray
) -> Iterator[av.VideoFrame]:
    """Yield the frames at `indices`. `read` gives the stored frames at any rising indices."""
    neighbours = {index + step for index in indices if combed[index] for step in (-1, 1)}
    needed = sorted(neighbours - {-1, len(combed)} | set(indices))
    stored = zip(needed, read(needed), strict=False)
    held: dict[int, av.VideoFrame] = {}
    for index in indices:
        last = min(index + 1, len(combed) - 1) if combed[index] else index
        held = {place: frame for place, frame in held.items() if place >= index - 1}
        while last not in held:
            if not (further := next(stored, None)):
                return
            held[further[0]] = further[1]
        yield _earlier_field(held[index], held.get(index - 1), held.get(index + 1)) if combed[index] else held[index]
