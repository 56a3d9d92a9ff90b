"""Makes clips whose frames can be told apart, and tables of them."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from mindone_opensora.data.dataset import Dataset

FOOTAGE = Path(__file__).parent / "footage"


def numbered_frames(count, height=48, width=64, first=0):
    """Frame i has the grey level 10 + 4i, and its top-left quarter is red."""
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = (10 + 4 * np.arange(first, first + count))[:, None, None, None]
    frames[:, : height // 2, : width // 2] = (220, 30, 30)
    return frames


def grey_levels(frames):
    height, width = frames.shape[1:3]
    return frames[:, -height // 4 :, -width // 4 :].mean(axis=(1, 2, 3))


def frame_numbers(frames):
    return np.rint((grey_levels(frames) - 9.6) / 4).astype(int).tolist()


def red_corners(frame):
    corners = {"top left": (2, 2), "top right": (2, -3), "bottom left": (-3, 2), "bottom right": (-3, -3)}
    return [name for name, at in corners.items() if int(frame[at][0]) - int(frame[at][1]) > 100]


def write_video(path, frames, codec="libx264", rate=24, times=None, options=None, muxer=None, prepare=None, **settings):
    """`times` count periods of `rate`. `settings` are set on the encoder, and `prepare` is given the stream."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, options=options or ({"qp": "4"} if codec == "libx264" else {}))
        stream.height, stream.width = frames.shape[1:3]
        for name, value in ({"pix_fmt": "yuv420p", "thread_count": 1} | settings).items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = index if times is None else times[index], 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_table(folder, lengths, header="path,text", extra=""):
    """A table of new clips `0.mp4`, `1.mp4`, ... that differ in content."""
    for index, length in enumerate(lengths):
        write_video(folder / f"{index}.mp4", numbered_frames(length, first=index))
    rows = [f"{index}.mp4,clip {index}{extra}" for index in range(len(lengths))]
    (folder / "table.csv").write_text("\n".join([header, *rows, ""]))
    return str(folder / "table.csv")


def dataset_of_sizes(sizes):
    """Enough for the planner, which opens no file."""
    names = [f"{index}.mp4" for index in range(len(sizes))]
    return Dataset(Path("/nowhere"), names, names, np.array(sizes, np.int32).reshape(-1, 3))
