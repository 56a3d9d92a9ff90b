"""Writing samples, and the conversions between bytes and floats."""

from fractions import Fraction

import numpy as np
import pytest

from mindone_opensora import UserError, read_clip
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.video import open_clip
from mindone_opensora.media.write import to_pixels, write_clip
from tests.made_clips import frame_numbers, numbered_frames


@pytest.mark.parametrize("size", [(48, 64), (47, 65)])
@pytest.mark.parametrize(("name", "count"), [("a.mp4", 13), ("a.MP4", 1), ("a.gif", 13), ("a.gif", 1), ("a.png", 1)])
def test_round_trip(tmp_path, name, count, size):
    frames = numbered_frames(count, *size)
    write_clip(tmp_path / "new" / name, frames, 24)
    again = read_clip(tmp_path / "new" / name)
    assert again.shape == frames.shape
    assert frame_numbers(again) == list(range(count))
    assert again[0, 5, 5].tolist() == pytest.approx([220, 30, 30], abs=4)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [name]


@pytest.mark.parametrize(("name", "fps"), [("a.mp4", 8), ("a.mp4", float(Fraction(30000, 1001))), ("a.gif", 24)])
def test_rate(tmp_path, name, fps):
    write_clip(tmp_path / name, numbered_frames(25), fps)
    assert open_clip(tmp_path / name).rate(0, 24) == pytest.approx(fps)


@pytest.mark.parametrize(("name", "fps"), [("a.png", 24), ("a.avi", 24), ("a.mp4", 0), ("file/a.mp4", 24)])
def test_what_cannot_be_written_is_refused(tmp_path, name, fps):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=name):
        write_clip(tmp_path / name, numbered_frames(2), fps)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_every_level_survives_normalising():
    frames = np.arange(768).astype(np.uint8).reshape(2, 8, 16, 3)
    values = normalise(frames)
    assert (values.shape, values.dtype, values.min(), values.max()) == ((3, 2, 8, 16), np.float32, -1, 1)
    assert np.array_equal(to_pixels(values), frames)
    assert np.array_equal(normalise(frames[None])[0], values)


def test_pixels_are_clamped_and_rounded_half_up():
    assert to_pixels(np.array([-3, 0, np.inf]).reshape(3, 1, 1, 1)).ravel().tolist() == [0, 128, 255]
    with pytest.raises(UserError, match="NaN"):
        to_pixels(np.full((3, 1, 1, 1), np.nan))


def test_the_same_frames_give_the_same_file_whatever_the_heap_held(tmp_path):
    rng, files = np.random.default_rng(0), set()
    frames = rng.integers(90, 170, (1, 32, 48, 3), np.uint8) + rng.integers(0, 30, (18, 32, 48, 3), np.uint8)
    for most in (4, 300, 30000) * 15:
        stale = [rng.integers(-3, most, size, np.int16) for size in rng.integers(10, 30000, 200)]
        del stale[::2]
        write_clip(tmp_path / "a.mp4", frames, 8)
        files.add((tmp_path / "a.mp4").read_bytes())
    assert len(files) == 1
