"""Phones' and cameras' photos are read whole, upright and in sRGB."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mindone_opensora import UserError, read_clip
from mindone_opensora.media.video import corrections_to
from tests.made_clips import numbered_frames, red_corners, write_video
from tests.unit.test_media_colours import COLOURS, LIGHT, TO_BT2020, TO_P3, card, display_p3, hlg, pq

INPUTS = Path(__file__).parents[1] / "inputs"
PHOTO = INPUTS / "phone/IMG_0001.HEIC"
IN_P3 = 1.055 * (LIGHT @ TO_P3.T) ** (1 / 2.4) - 0.055


def write_heic(path, pixels, **settings):
    mode = "RGB;16" if pixels.dtype == np.uint16 else "RGB"
    picture = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    picture.save(path, quality=95, chroma=444, **settings)
    return path


def scanned(script, path):
    return {clip["path"]: clip for clip in json.loads(script("scan", "--json", path).out)["clips"]}


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg", "a.mov"])
def test_all_tiles_are_read_whatever_the_name(tmp_path, name):
    frames = read_clip(shutil.copy(PHOTO, tmp_path / name))
    assert frames.shape == (1, 192, 256, 3)
    assert np.abs(frames[0] - np.asarray(Image.open(INPUTS / "phone-expected.png"), float)).mean() < 3
    assert corrections_to(tmp_path / name) == ["whole HEIF"]


def test_a_table_and_a_folder_hold_the_photo(script):
    (photo,) = scanned(script, INPUTS / "phone.csv").values()
    assert (photo["num_frames"], photo["height"], photo["width"]) == (1, 192, 256)
    clips = scanned(script, INPUTS / "phone")
    assert [name for name in clips if clips[name]["usable"]] == ["IMG_0001.HEIC", "IMG_0002.JPG"]
    assert clips["IMG_0001.HEIC"]["caption"] == "A quilt of four colours."


@pytest.mark.parametrize(("orientation", "corner"), [(6, "top right"), (3, "bottom right"), (8, "bottom left")])
def test_a_turned_grid_is_turned_once(tmp_path, orientation, corner):
    exif = Image.Exif()
    exif[0x112] = orientation
    path = write_heic(tmp_path / "a.heic", numbered_frames(1, 128, 192)[0], exif=exif.tobytes(), tile_size=64)
    (frame,) = read_clip(path)
    assert frame.shape[:2] == ((128, 192) if orientation == 3 else (192, 128))
    assert red_corners(frame) == [corner]


@pytest.mark.parametrize(
    ("coded", "settings"),
    [
        (IN_P3, {"icc_profile": display_p3()}),
        (IN_P3, {"color_primaries": 12, "transfer_characteristics": 13}),
        (pq(LIGHT @ TO_BT2020.T), {"color_primaries": 9, "transfer_characteristics": 16}),
        (hlg(LIGHT @ TO_BT2020.T), {"color_primaries": 9, "transfer_characteristics": 18}),
    ],
)
def test_ten_bits_of_wide_colour(tmp_path, coded, settings):
    path = write_heic(tmp_path / "a.hif", card(np.rint(coded * 65535).astype(np.uint16)), **settings)
    np.testing.assert_allclose(read_clip(path)[0, 8, 8::16], COLOURS, atol=4)
    assert corrections_to(path) == ["colours", "whole HEIF"]


def test_an_avifs_colour_tags_are_followed(tmp_path):
    path = tmp_path / "a.avif"
    Image.fromarray(card(np.rint(IN_P3 * 255).astype(np.uint8))).save(path, quality=100, subsampling="4:4:4")
    assert corrections_to(path) == []
    path.write_bytes(path.read_bytes().replace(b"nclx\0\1", b"nclx" + struct.pack(">H", 12)))
    np.testing.assert_allclose(read_clip(path)[0, 8, 8::16], COLOURS, atol=4)
    assert corrections_to(path) == ["colours"]


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_photo_that_is_cut_short_is_not_read_as_its_first_tile(tmp_path, share):
    (tmp_path / "a.heic").write_bytes(PHOTO.read_bytes()[: int(share * PHOTO.stat().st_size)])
    with pytest.raises(UserError, match="image is damaged"):
        read_clip(tmp_path / "a.heic")


def test_a_raw_files_thumbnail_is_not_taken_for_the_photo(tmp_path):
    Image.new("RGB", (32, 24)).save(tmp_path / "a.dng", "TIFF", tiffinfo={254: 1})
    with pytest.raises(UserError, match="raw file"):
        read_clip(tmp_path / "a.dng")


def test_both_halves_of_a_live_photo_take_its_caption(script, tmp_path):
    shutil.copy(PHOTO, tmp_path)
    write_video(tmp_path / "IMG_0001.MOV", numbered_frames(5))
    (tmp_path / "IMG_0001.AAE").write_text("<plist/>")
    (tmp_path / "IMG_0001.txt").write_text("A quilt.")
    found = {name: (clip["num_frames"], clip["caption"]) for name, clip in scanned(script, tmp_path).items()}
    assert found == {"IMG_0001.HEIC": (1, "A quilt."), "IMG_0001.MOV": (5, "A quilt.")}


def test_a_captioned_file_is_read_or_named_whatever_its_suffix(script, tmp_path):
    shutil.copy(INPUTS / "phone/IMG_0002.JPG", tmp_path / "a.download")
    (tmp_path / "b.jxl").write_bytes(b"\xff\x0a" + bytes(100))
    for name in ("a.txt", "b.txt", "b.json", "README.txt", "README.md"):
        (tmp_path / name).write_text("Words.")
    assert {name: clip["usable"] for name, clip in scanned(script, tmp_path).items()} == {
        "a.download": True,
        "b.jxl": False,
    }


def test_a_turned_avif_grid_of_ten_bits():
    """Made by `avifenc --grid 4x3 --irot 1 -d 10`."""
    (frame,) = read_clip(INPUTS / "phone-grid.avif")
    assert np.abs(frame - np.rot90(np.asarray(Image.open(INPUTS / "phone-expected.png"), float))).mean() < 3
