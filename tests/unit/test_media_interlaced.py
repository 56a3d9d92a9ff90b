"""Interlaced video comes out with one moment in each frame, and progressive video as it is stored."""

from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest

from mindone_opensora import read_clip
from mindone_opensora.media.excerpt import Cut, Excerpt, Moment
from mindone_opensora.media.video import corrections_to, open_clip
from mindone_opensora.preparation.pieces import frames_of, survey

CAMERA = Path(__file__).parents[1] / "inputs/interlaced/00001.MTS"
H264 = ("libx264", "yuv420p", {"qp": "4", "flags": "+ildct+ilme", "g": "5"})
MPEG2 = ("mpeg2video", "yuv420p", {"qmax": "2", "flags": "+ildct+ilme"})
CODECS = {
    "a.mts": H264,
    "a.mp4": H264,
    "a.mpg": MPEG2,
    "a.mkv": ("ffv1", "yuv422p10le", {}),
    "a.mov": ("prores_ks", "yuv422p10le", {"flags": "+ildct"}),
}


def scene(moment, size=(96, 192)):
    """A white bar, 16 wide, that moves 4 columns in each moment, before a ground with fine detail."""
    ground = np.random.default_rng(0).integers(60, 70, (*size, 1), np.uint8).repeat(3, 2)
    ground[:, 4 * moment : 4 * moment + 16] = 240
    return ground


def woven(number, order, size=(96, 192)):
    frame, later = scene(2 * number, size), int(order == "tff")
    frame[later::2] = scene(2 * number + 1, size)[later::2]
    return frame


def write_flagged(path, frames, order, codec, pix_fmt, options):
    height, width = frames[0].shape[:2]
    graph = av.filter.Graph()
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt="rgb24", time_base="1/25")
    graph.link_nodes(source, graph.add("setfield", order), graph.add("format", pix_fmt), graph.add("buffersink"))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options, width=width, height=height, pix_fmt=pix_fmt)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode())
    return path


def bars(frame):
    """The first and last white column, for each different row."""
    return {(int(row.argmax()), len(row) - 1 - int(row[::-1].argmax())) for row in frame[..., 1] > 160}


def stored(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    assert all(frame.interlaced_frame for frame in frames)
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def test_a_camcorders_bar_covers_the_same_columns_in_every_row(script):
    frames = read_clip(CAMERA)
    assert [bars(frame) for frame in frames] == [{(8 * (n % 14), 8 * (n % 14) + 15)} for n in range(50)]
    assert corrections_to(CAMERA) == ["deinterlacing"]
    assert "it is interlaced" in script("scan", "", CAMERA.parent).out


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize("name", CODECS)
def test_each_frame_shows_its_earlier_field(tmp_path, name, order):
    path = write_flagged(tmp_path / name, [woven(number, order) for number in range(12)], order, *CODECS[name])
    assert len(bars(stored(path)[3])) == 2
    assert [bars(frame) for frame in read_clip(path)] == [{(8 * n, 8 * n + 15)} for n in range(12)]


def test_a_dv_tape(tmp_path):
    frames = [woven(number, "bff", (576, 720)) for number in range(4)]
    path = write_flagged(tmp_path / "a.avi", frames, "bff", "dvvideo", "yuv420p", {})
    assert [len(bars(frame)) for frame in read_clip(path)] == [1] * 4


@pytest.mark.parametrize("backend", ["av", "decord"])
def test_a_frame_is_the_same_however_it_is_reached(tmp_path, backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    path = write_flagged(tmp_path / "a.mp4", [woven(number, "tff") for number in range(20)], "tff", *H264)
    whole = read_clip(path)
    for indices in ([0], [19], [5, 6, 7], [3, 10, 17]):
        frames = list(open_clip(path, backend).frames(indices))
        np.testing.assert_array_equal(frames, whole[indices])
        assert [bars(frame) for frame in frames] == [{(8 * n, 8 * n + 15)} for n in indices]
    part = open_clip(Excerpt(path, Cut(Moment(0.4), Moment(0.6))), backend)
    np.testing.assert_array_equal(list(part.frames(range(5))), whole[10:15])


def test_prepare_measures_the_frames_that_are_trained_on():
    (piece,) = survey(CAMERA, 1000).pieces
    assert [len(bars(full())) for _, full in frames_of(piece)] == [1] * 50


@pytest.mark.parametrize("held", [1, 3])
def test_progressive_video_that_is_only_flagged_keeps_every_pixel(tmp_path, held):
    path = write_flagged(tmp_path / "a.mts", [scene(2 * (n // held)) for n in range(20)], "tff", *H264)
    np.testing.assert_array_equal(read_clip(path), stored(path))
    assert corrections_to(path) == []


def test_an_edit_of_both_kinds_is_judged_by_its_parts(tmp_path):
    frames = [scene(2 * (n % 20)) for n in range(70)] + [woven(n % 20, "tff") for n in range(50)]
    path = write_flagged(tmp_path / "a.mts", frames, "tff", *H264)
    read = read_clip(path)
    np.testing.assert_array_equal(read[:60], stored(path)[:60])
    assert {len(bars(frame)) for frame in read[70:]} == {1}


def test_a_recording_that_turns_interlaced(tmp_path):
    first = write_flagged(tmp_path / "1.ts", [scene(2 * n) for n in range(8)], "prog", *H264[:2], {"qp": "4"})
    second = write_flagged(tmp_path / "2.ts", [woven(n, "tff") for n in range(8)], "tff", *H264)
    (tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert [bars(frame) for frame in read_clip(tmp_path / "a.ts")] == [{(8 * n, 8 * n + 15)} for n in range(8)] * 2


@pytest.mark.parametrize("name", ["a.mts", "a.mp4", "a.mpg"])
def test_a_part_of_a_tape_does_not_cost_the_whole_tape(tmp_path, monkeypatch, name):
    path = write_flagged(tmp_path / name, [woven(number % 20, "tff") for number in range(200)], "tff", *CODECS[name])
    first = 10 if name == "a.mpg" else 150  # which cannot be sought in
    part = Excerpt(path, Cut(Moment(frames=first), Moment(frames=first + 5)))
    whole, steps = read_clip(path), []
    open_clip(part)
    monkeypatch.setattr("mindone_opensora.media.source.progress_listeners", [lambda: steps.append(1)])
    np.testing.assert_array_equal(list(open_clip(part).frames(range(5))), whole[first : first + 5])
    assert len(steps) < 50
