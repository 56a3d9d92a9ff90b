"""Decoding: every container gives its true frames, upright and in order, or a reason."""

import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mindone_opensora import read_clip
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.media import source, video
from mindone_opensora.media.source import BadClip
from mindone_opensora.media.video import open_clip, probe_clip
from tests.made_clips import FOOTAGE, frame_numbers, grey_levels, numbered_frames, red_corners, write_video

EXPECTED = json.loads((FOOTAGE / "expected.json").read_text(encoding="utf-8"))
B_FRAMES = {"qp": "4", "x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"qp": "4", "x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
HEVC = {"x265-params": "qp=4:keyint=12:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none"}
FINE = {"qmin": "1", "qmax": "1", "g": "12"}
VPX = {"qmin": "0", "qmax": "2", "g": "12", "b": "1M"}


def window(path, frames, start=0, stride=1):
    return read_window(path, View((frames, 48, 64), start, stride, "resize_crop", "av"))


def assert_reads(path, numbers):
    """As a whole, and from every position."""
    numbers = list(numbers)
    assert probe_clip(path) == (len(numbers), 48, 64)
    assert frame_numbers(read_clip(path)) == numbers
    clip = open_clip(path)
    for start in range(len(numbers)):
        wanted = list(range(start, len(numbers), 2))[:3]
        assert frame_numbers(np.stack(list(clip.frames(wanted)))) == [numbers[index] for index in wanted]


def remux(origin, target, change):
    with av.open(str(origin)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in change([packet for packet in reader.demux(video=0) if packet.size]):
            packet.stream = stream
            writer.mux(packet)
    return target


@pytest.mark.parametrize("name", EXPECTED)
def test_footage(name):
    expected = EXPECTED[name]
    if not expected["usable"]:
        with pytest.raises(BadClip, match=name):
            read_clip(FOOTAGE / name)
        return
    frames = read_clip(FOOTAGE / name)
    assert frames.dtype == np.uint8
    assert frames.shape == (*probe_clip(FOOTAGE / name), 3)
    assert frames.shape[:3] == (expected["num_frames"], expected["height"], expected["width"])
    assert all(red_corners(frame) == ["top left"] for frame in frames)
    assert grey_levels(frames) == pytest.approx(40 + 3 * np.arange(len(frames)), abs=25 if "gif" in name else 1.5)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((f"a.{suffix}", "libx264", B_FRAMES) for suffix in ("mp4", "mov", "mkv", "ts", "flv", "avi", "h264", "nut")),
        *((f"open.{suffix}", "libx264", OPEN_GOP) for suffix in ("mp4", "mkv", "ts")),
        *((f"hevc.{suffix}", "libx265", HEVC) for suffix in ("mp4", "mkv", "ts")),
        ("vp8.webm", "libvpx", VPX),
        ("vp9.webm", "libvpx-vp9", VPX),
        ("vp9.ivf", "libvpx-vp9", VPX),
        ("av1.mp4", "libsvtav1", {"g": "16", "crf": "1", "preset": "12"}),
        ("av1.mkv", "libsvtav1", {"g": "16", "crf": "1", "preset": "12"}),
        ("xvid.avi", "mpeg4", FINE | {"bf": "2"}),
        ("mpeg4.mp4", "mpeg4", FINE | {"bf": "2"}),
        ("dvd.mpg", "mpeg2video", FINE | {"bf": "2"}),
        ("broadcast.ts", "mpeg2video", FINE | {"bf": "2"}),
        ("a.wmv", "msmpeg4", FINE),
        ("a.y4m", "rawvideo", {}),
        ("lossless.mkv", "ffv1", {}),
    ],
)
def test_containers_and_codecs(tmp_path, name, codec, options):
    # Under root SVT-AV1 gives its caller real-time priority for good, and later tests would starve the machine.
    with ThreadPoolExecutor(1) as apart:
        path = apart.submit(write_video, tmp_path / name, numbered_frames(30), codec, rate=25, options=options).result()
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
    assert_reads(path, range(30))
    assert window(path, 5, start=13).fps == 25


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("a.mov", "prores", "yuv422p10le"), ("a.avi", "mjpeg", "yuvj420p")]
)
def test_camera_formats(tmp_path, name, codec, pix_fmt):
    assert_reads(write_video(tmp_path / name, numbered_frames(6), codec, options=FINE, pix_fmt=pix_fmt), range(6))


def test_fragmented_mp4(tmp_path):
    muxer = {"movflags": "frag_keyframe+empty_moov"}
    assert_reads(write_video(tmp_path / "a.mp4", numbered_frames(30), options=B_FRAMES, muxer=muxer), range(30))


def test_an_edit_list_hides_the_frames_that_it_cuts(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(30), options=B_FRAMES, times=range(-5, 25))
    assert_reads(path, range(5, 30))


@pytest.mark.parametrize(("options", "dropped"), [(B_FRAMES, 3), (OPEN_GOP, 9)])
def test_a_recording_that_starts_midway_begins_at_its_first_keyframe(tmp_path, options, dropped):
    whole = write_video(tmp_path / "whole.ts", numbered_frames(30), options=options)
    assert_reads(remux(whole, tmp_path / "cut.ts", lambda packets: packets[dropped:]), range(12, 30))


def test_b_frames_whose_times_are_in_decoding_order(tmp_path):
    def in_decoding_order(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts + 2 * packet.duration
        return packets

    whole = write_video(tmp_path / "whole.mp4", numbered_frames(30), options=B_FRAMES)
    assert_reads(remux(whole, tmp_path / "copied.mp4", in_decoding_order), range(30))


def test_hidden_vp8_frames_are_not_counted(tmp_path):
    def hide_the_fifth(packets):
        data = bytes(packets[4])
        packets[4].update(bytes([data[0] & ~0x10]) + data[1:])
        return packets

    whole = write_video(tmp_path / "whole.webm", numbered_frames(15), "libvpx", options=VPX)
    assert_reads(remux(whole, tmp_path / "hidden.webm", hide_the_fifth), [n for n in range(15) if n != 4])


def test_joined_streams_whose_clock_restarts(tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", numbered_frames(16, first=n), options=B_FRAMES) for n in (0, 16)]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_reads(tmp_path / "both.ts", range(32))


def test_a_size_that_changes_midway_keeps_the_first(tmp_path):
    small = write_video(tmp_path / "0.ts", numbered_frames(5))
    large = write_video(tmp_path / "1.ts", numbered_frames(5, 96, 128, first=5), times=range(5, 10))
    (tmp_path / "both.ts").write_bytes(small.read_bytes() + large.read_bytes())
    assert_reads(tmp_path / "both.ts", range(10))


def test_a_header_that_overstates_the_length_is_not_believed(tmp_path):
    path = write_video(tmp_path / "a.avi", numbered_frames(20), "mpeg4", options=FINE)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 431)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 431)
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 431
    assert_reads(path, range(20))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("share", [0.55, 0.7, 0.85])
def test_a_download_cut_after_its_index_gives_true_frames_or_a_reason(tmp_path, name, share):
    frames = numbered_frames(60)
    frames[:, :20, :20] = np.random.default_rng(0).integers(256, size=(60, 20, 20, 3))
    muxer = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, frames, options={"qp": "4", "bf": "0", "g": "12"}, muxer=muxer)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    try:
        count = probe_clip(path).num_frames
    except BadClip as error:
        assert "damaged" in error.reason
    else:
        assert count < 60
        assert frame_numbers(read_clip(path)) == list(range(count))


def test_damage_in_the_middle_is_found_by_decoding_every_frame(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(36, 48, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", frames, options=B_FRAMES)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 6000] = bytes(6000)
    path.write_bytes(data)
    assert probe_clip(path).num_frames == 36
    with pytest.raises(BadClip, match="damaged"):
        probe_clip(path, every_frame=True)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrices(tmp_path, quarter_turns, mirrored):
    # The tag turns the stored picture anticlockwise and then mirrors it, so it is stored the other way round.
    shown = numbered_frames(3)
    stored = np.rot90(shown[:, :, ::-1] if mirrored else shown, -quarter_turns, axes=(1, 2))
    path = write_video(
        tmp_path / "a.mp4", stored, prepare=lambda stream: stream.set_display_rotation(90 * quarter_turns, mirrored)
    )
    assert_reads(path, range(3))
    assert red_corners(window(path, 2).values[0]) == ["top left"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_pixels_that_are_not_square(tmp_path, name):
    path = write_video(tmp_path / name, numbered_frames(9, 48, 32), sample_aspect_ratio=Fraction(2))
    assert_reads(path, range(9))


@pytest.mark.parametrize(("space", "full_range", "luma"), [(1, 1, (0.2126, 0.0722)), (6, 2, (0.299, 0.114))])
def test_colour_tags_are_followed(tmp_path, space, full_range, luma):
    red, green, blue = 200, 60, 30
    y = luma[0] * red + (1 - sum(luma)) * green + luma[1] * blue
    u, v = (blue - y) / (2 - 2 * luma[1]), (red - y) / (2 - 2 * luma[0])
    levels = (
        (y, 128 + u, 128 + v) if full_range == 2 else (16 + y * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255)
    )
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"qp": "0"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.colorspace, codec.color_range = (
            16,
            16,
            "yuv444p",
            space,
            full_range,
        )
        planes = np.tile(np.rint(levels).astype(np.uint8)[:, None, None], (1, 16, 16))
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")) + stream.encode())
    assert read_clip(tmp_path / "a.mp4")[0, 8, 8].tolist() == pytest.approx([red, green, blue], abs=2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(
    ("rate", "stride", "fps"), [(24, 1, 24), (60, 1, 60), (24, 3, 8), (25, 2, 12), (Fraction(30000, 1001), 1, 29)]
)
def test_the_rate_is_that_of_the_frames_used(tmp_path, name, rate, stride, fps):
    path = write_video(tmp_path / name, numbered_frames(30), rate=rate)
    assert {window(path, 5, start, stride).fps for start in range(8)} == {fps}


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_measured_in_the_window(tmp_path, name):
    path = write_video(tmp_path / name, numbered_frames(30), rate=60, times=[*range(15), *range(15, 90, 5)])
    assert_reads(path, range(30))
    assert [window(path, 9, start).fps for start in (0, 17)] == [60, 12]


def test_a_short_clip_repeats_its_last_frame_at_its_own_rate(tmp_path):
    short = window(write_video(tmp_path / "a.mp4", numbered_frames(5)), 8, stride=3)
    assert (frame_numbers(short.values), short.fps) == ([0, 1, 2, 3, 4, 4, 4, 4], 24)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_exif_orientations(tmp_path, name, orientation):
    shown = numbered_frames(1)[0]
    turned = shown.swapaxes(0, 1)
    stored = [shown, shown[:, ::-1], shown[::-1, ::-1], shown[::-1], turned, turned[::-1], turned[::-1, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray([*stored, turned[:, ::-1]][orientation - 1]).save(tmp_path / name, exif=exif)
    (frame,) = read_clip(tmp_path / name)
    assert (frame.shape, red_corners(frame)) == (shown.shape, ["top left"])


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "CMYK"), ("a.png", "P"), ("a.png", "RGBA"), ("a.bmp", "RGB"), ("a.gif", "P")]
)
def test_colour_modes(tmp_path, name, mode):
    Image.new("RGB", (8, 6), (204, 51, 0)).convert(mode).save(tmp_path / name)
    assert read_clip(tmp_path / name)[0, 3, 3].tolist() == pytest.approx([204, 51, 0], abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path, name):
    Image.fromarray(np.full((6, 8), 100 * 257, np.uint16)).save(tmp_path / name)
    assert read_clip(tmp_path / name)[0, 3, 3].tolist() == [100] * 3


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_animations(tmp_path, name):
    first, *rest = map(Image.fromarray, numbered_frames(6))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=50, lossless=True)
    assert_reads(tmp_path / name, range(6))
    assert window(tmp_path / name, 4).fps == 20


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["usable"]])
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_changed_bytes_give_frames_or_a_reason_but_no_crash(tmp_path, name):
    rng, reasons = np.random.default_rng(0), []
    for _ in range(15):
        data = np.fromfile(FOOTAGE / name, np.uint8)
        data[rng.integers(len(data), size=6)] = rng.integers(256, size=6)
        data.tofile(tmp_path / "clip")
        try:
            assert window(tmp_path / "clip", 5, start=3).values.shape == (5, 48, 64, 3)
        except BadClip as error:
            reasons.append(error.reason)
    assert all(reasons)


def test_content_decides_not_the_suffix(tmp_path):
    (tmp_path / "video.jpg").write_bytes((FOOTAGE / "clips/short.mp4").read_bytes())
    (tmp_path / "still.mp4").write_bytes((FOOTAGE / "clips/still.png").read_bytes())
    assert [len(read_clip(tmp_path / name)) for name in ("video.jpg", "still.mp4")] == [5, 1]


@pytest.mark.parametrize("name", ["concat:a.mp4", "frame%03d.mp4", "-i.mp4", "a?b#c.mp4"])
def test_a_name_is_never_a_protocol_or_a_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes((FOOTAGE / "clips/short.mp4").read_bytes())
    assert len(read_clip(name)) == 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile real.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"),
        ("notes.txt", "FFmpeg would render a text file as a video.\n" * 50),
    ],
)
def test_playlists_and_text_are_refused(tmp_path, name, text):
    write_video(tmp_path / "real.ts", numbered_frames(5))
    (tmp_path / name).write_text(text)
    with pytest.raises(BadClip, match="not a video"):
        read_clip(tmp_path / name)


def test_other_things_that_are_no_clip(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "cut.png").write_bytes((FOOTAGE / "clips/still.png").read_bytes()[:-60])
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream, silence = container.add_stream("aac", rate=8000), np.zeros((1, 4096), np.float32)
        frame = av.AudioFrame.from_ndarray(silence, format="fltp", layout="mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    reasons = {"pipe.mp4": "regular", ".": "its frame cut.png", "cut.png": "damaged", "sound.mp4": "no video stream"}
    for name, reason in (reasons | {"https://clips.invalid/a.mp4": "only local files"}).items():
        with pytest.raises(BadClip, match=reason):
            read_clip(tmp_path / name)


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (source, "MAX_PIXELS", "plain.mp4"),
        (source, "MAX_PIXELS", "still.png"),
        (source, "MAX_ELONGATION", "still.png"),
        (source, "MAX_FRAMES", "plain.mp4"),
        (source, "MAX_FRAMES", "loop.gif"),
        (video, "MAX_CLIP_BYTES", "plain.mp4"),
    ],
)
def test_limits(monkeypatch, module, limit, name):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(video.UserError, match=r"limit|more than"):
        read_clip(FOOTAGE / "clips" / name)


def test_reading_leaves_no_files_open_and_no_frames_for_the_garbage_collector():
    script = """
import gc, os, sys, av, pathlib
from mindone_opensora.data.windows import View, read_window
gc.disable()
for _ in range(30):
    read_window(pathlib.Path(sys.argv[1]), View((5, 8, 8), 3, 1, "resize_crop", "av"))
print(len(os.listdir("/dev/fd")), sum(isinstance(item, av.VideoFrame) for item in gc.get_objects()))
"""
    output = subprocess.check_output([sys.executable, "-c", script, FOOTAGE / "clips/phone.mp4"])
    open_files, frames = map(int, output.split())
    assert open_files < 10
    assert frames == 0
