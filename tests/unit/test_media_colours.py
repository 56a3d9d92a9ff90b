"""Profiles, HDR and transparency: a card of sRGB colours must come back, and `scan` must name the file."""

import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from mindone_opensora import UserError, read_clip

COLOURS = np.array([(235, 235, 235), (200, 30, 30), (30, 180, 60), (40, 60, 200)])
LIGHT = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
# From sRGB's light, as ITU-R BT.2087 and SMPTE EG 432 give them.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def card(colours):
    return np.repeat(np.repeat(colours[None], 16, 0), 16, 1)


def assert_is_the_card(path):
    np.testing.assert_allclose(read_clip(path)[0, 8, 8::16], COLOURS, atol=4)


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    shown = light * 203 / 1000
    scene = shown / (shown @ [0.2627, 0.678, 0.0593])[:, None] ** (0.2 / 1.2)
    return np.where(
        scene < 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


def write_tagged(path, coded, matrix, transfer, primaries):
    luma = coded @ [0.2627, 0.678, 0.0593]
    planes = [64 + 876 * luma, 512 + 896 * (coded[:, 2] - luma) / 1.8814, 512 + 896 * (coded[:, 0] - luma) / 1.4746]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=24, width=64, height=16, pix_fmt="yuv420p10le")
        codec, frame = stream.codec_context, av.VideoFrame(64, 16, "yuv420p10le")
        codec.colorspace, codec.color_trc, codec.color_primaries, codec.color_range = matrix, transfer, primaries, 1
        for plane, values in zip(frame.planes, planes, strict=True):
            rows, step = np.zeros((plane.height, plane.line_size // 2), "<u2"), 16 // plane.height
            rows[:, : plane.width] = card(np.rint(values))[::step, ::step]
            plane.update(rows)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(("curve", "tag", "name"), [(pq, 16, "PQ"), (hlg, 18, "HLG")])
def test_hdr_is_tone_mapped(script, tmp_path, curve, tag, name):
    assert_is_the_card(path := write_tagged(tmp_path / "a.mkv", curve(LIGHT @ TO_BT2020.T), 9, tag, 9))
    assert f"a.mkv: it is HDR ({name})" in script("scan", "", path).out
    bright = read_clip(write_tagged(tmp_path / "b.mkv", curve(np.repeat([[1.0], [1.5], [2], [4]], 3, 1)), 9, tag, 9))
    assert np.all(np.diff(bright[0, 8, 8::16, 1].astype(int)) > 0), "highlights are clipped"


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (10, "constant luminance")])
def test_a_matrix_that_ffmpeg_lacks_is_named(tmp_path, matrix, name):
    with pytest.raises(UserError, match=name):
        read_clip(write_tagged(tmp_path / "a.mkv", COLOURS / 255, matrix, 1, 1))


def display_p3():
    """sRGB's profile, with the primaries and the name of another."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "P3 D".encode("utf-16-be"))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_an_icc_profile_is_applied(script, tmp_path, name):
    coded = np.rint(255 * (1.055 * (LIGHT @ TO_P3.T) ** (1 / 2.4) - 0.055)).astype(np.uint8)
    Image.fromarray(card(coded)).save(tmp_path / name, icc_profile=display_p3(), quality=98, subsampling=0)
    assert_is_the_card(tmp_path / name)
    assert "converted from the profile P3" in script("scan", "", tmp_path).out


def test_a_damaged_profile_is_named_and_the_picture_kept(script, tmp_path):
    Image.fromarray(card(COLOURS.astype(np.uint8))).save(tmp_path / "a.png", icc_profile=b"not a profile")
    assert_is_the_card(tmp_path / "a.png")
    assert "profile cannot be used" in script("scan", "", tmp_path).out


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp", "a.mkv"])
def test_hidden_pixels_have_no_effect(script, tmp_path, name):
    rgba = card(np.array([(200, 30, 30, 255), (0, 255, 0, 0)], np.uint8))
    if name.endswith("mkv"):
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("ffv1", rate=24, width=32, height=16, pix_fmt="bgra")
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(rgba, format="rgba")), *stream.encode()])
    else:
        Image.fromarray(rgba).save(tmp_path / name, lossless=True, exact=True)
    assert read_clip(tmp_path / name)[0, 8, 8::16].tolist() == [[200, 30, 30], [255, 255, 255]]
    assert f"{name}: it has transparent pixels" in script("scan", "", tmp_path).out
