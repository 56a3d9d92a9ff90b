"""WebDataset's tar shards on a disk."""

import gzip
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.base import local_cache, stored_files, tar_index
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.controls import control_files
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.table import read_table, table_exists
from mindone_opensora.media.source import BadClip
from mindone_opensora.media.video import open_clip
from tests.made_clips import frame_numbers, numbered_frames, write_video
from tests.made_shards import pack, write_tar
from tests.unit.test_datasets import epoch_of, fill_folder
from tests.unit.test_loss_masks import batch_of

SIZE = {"image_size": (48, 64), "num_frames": 5, "num_parallel_workers": 1}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(local_cache.FOLDER, str(tmp_path / "local"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", numbered_frames(12)).read_bytes()


def rows_of(csv_path, **settings):
    table = read_table(DataConfig(csv_path=str(csv_path), **settings))
    return [
        (name, table.faults.get(row) or caption)
        for row, (name, caption) in enumerate(zip(table.names, table.captions, strict=True))
    ]


def first_epoch(csv_path, **settings):
    """The dataset, and all that training is given of it."""
    data = DataConfig(csv_path=csv_path, **SIZE | settings)
    dataset, planned = epoch_of(data)
    with Loader(dataset, data, 0) as loader:
        return dataset, [(each.captions, each.pixels.tobytes(), each.failures) for each in loader.load(planned)]


def test_shards_give_the_batches_and_digests_of_their_folder(tmp_path, monkeypatch):
    fill_folder(tmp_path / "clips", [9, 11, 30, 7, 14], "clip {}")
    (loose, expected), (packed, found) = map(first_epoch, ("clips", pack("clips", tmp_path, 2)))
    assert found == expected and len(found) == 5
    assert packed.names[2:4] == ["part-001.tar/2.mp4", "part-001.tar/3.mp4"]
    monkeypatch.setattr(stored_files, "_BLOCK", 500)
    monkeypatch.setenv(local_cache.FOLDER, str(tmp_path / "empty"))
    digests = list(map(packed.content_digest, range(5)))
    assert digests == list(map(loose.content_digest, range(5))) and len(set(digests)) == 5
    assert packed.stamps(range(5)) == list(map(packed.stamp, range(5))) and all(packed.stamps(range(5)))


@pytest.mark.parametrize(
    "csv_path", ["s/p{08..10}.tar", "s/p{08,09,10}.tar", "s/{p08.tar,p{09..10}.tar}", "s/p*.tar", "s"]
)
def test_ways_to_name_shards(tmp_path, csv_path):
    for number in ("10", "08", "09"):
        write_tar(tmp_path / f"s/p{number}.tar", [("a.mp4", b"1"), ("a.txt", number)])
    assert rows_of(csv_path) == [(f"p{number}.tar/a.mp4", number) for number in ("08", "09", "10")]
    assert table_exists(csv_path) and not table_exists("t" + csv_path)


def test_shards_in_several_folders(tmp_path):
    for folder in "ab":
        write_tar(tmp_path / f"{folder}/0.tar", [("a.mp4", b"1"), ("a.txt", folder)])
    assert rows_of("{a,b}/0.tar") == [("a/0.tar/a.mp4", "a"), ("b/0.tar/a.mp4", "b")]


@pytest.mark.parametrize(
    ("csv_path", "words"),
    [
        ("p{0..1}.tar", "p1.tar does not exist"),
        ("q*.tar", r"q\*.tar does not exist"),
        ("p{0..99999999999}.tar", "more than 100,000"),
        ("p" + "{a,b}" * 40 + ".tar", "more than 100,000"),
        ("p{0..1.tar", "braces"),
        ("p0.tar.gz", "compressed"),
    ],
)
def test_a_pattern_is_refused(tmp_path, csv_path, words):
    write_tar(tmp_path / "p0.tar", [("a.mp4", b"1"), ("a.txt", "a")])
    with pytest.raises(UserError, match=words):
        rows_of(csv_path)


def test_a_samples_texts_give_its_caption_and_its_columns(tmp_path):
    facts = {"caption": "from JSON", "num_frames": 9, "height": 48, "width": 64, "cut": [2, 8], "path": "/else.mp4"}
    members = [("./d/a.mp4", b"1"), ("d/a.json", json.dumps(facts)), ("d/a.jpg", b"1"), ("d/._a.mp4", b"1")]
    members += [
        ("b.json", json.dumps(facts | {"text": "x"})),
        ("b.txt", "一只猫在桌子上\r\n".encode("gbk")),
        ("b.png", b"1"),
    ]
    members += [(f"c.v{n}.{end}", f"take {n}") for n in (1, 2) for end in ("mp4", "txt")]
    members += [("e.video.mp4", b"1"), ("e.txt", "short"), ("e.long", "long"), ("f.mp4", b"1")]
    write_tar(tmp_path / "s.tar", members)
    assert [(name[6:], caption) for name, caption in rows_of("s.tar", table_encoding="gbk")] == [
        ("b.png", "一只猫在桌子上"),
        ("c.v1.mp4", "take 1"),
        ("c.v2.mp4", "take 2"),
        ("d/a.mp4", "from JSON"),
        ("e.video.mp4", "short"),
        ("f.mp4", ""),
    ]
    table = read_table(DataConfig(csv_path="s.tar", table_encoding="gbk"))
    assert table.sizes[3].tolist() == [9, 48, 64] and table.label(3) == "s.tar/d/a.mp4 [frame 2 to frame 8]"
    assert ("s.tar/e.video.mp4", "long") in rows_of("s.tar", caption_column="long")
    assert [name for name, _ in rows_of("s.tar", media="images", table_encoding="gbk")] == [
        "s.tar/b.png",
        "s.tar/d/a.jpg",
    ]
    with pytest.raises(UserError, match=r"KEY\.mov"):
        rows_of("s.tar", video_column="mov", table_encoding="gbk")


def link(name, kind, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, str(target)
    return info


def test_nothing_outside_a_shard_is_opened(tmp_path, video):
    (outside := tmp_path / "outside.mp4").write_bytes(video)
    members = [link("a.mp4", tarfile.SYMTYPE, outside), link("b.mp4", tarfile.LNKTYPE, outside), (str(outside), video)]
    members += [("../up.mp4", video), ("c.mp4", video), ("c.json", json.dumps({"loss_mask": "../outside.mp4"}))]
    members += [("d.mp4", f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{outside}\n#EXT-X-ENDLIST\n")]
    members += [("e.mp4", video), link("e.txt", tarfile.SYMTYPE, outside), ("f.mp4", video), ("f.json", "[")]
    write_tar(tmp_path / "in/s.tar", [*members, ("good.mp4", video)])
    dataset = load_dataset(DataConfig(csv_path="in/s.tar", keep_uncaptioned=True, **SIZE))
    assert dataset.names == ["s.tar/good.mp4"] and not (tmp_path / "up.mp4").exists()
    words = ["leads out", "leads out", "link", "link", "no plain file of its shard", "not a video", "link", "JSON"]
    assert [word in why for word, (_, why) in zip(words, dataset.rejected, strict=True)] == [True] * 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2000],
        lambda data: data[:3584],  # between two members
        lambda data: data[:3584] + b"x" * 512 + data[4096:],
        lambda data: data + data,
        lambda data: b"",
        gzip.compress,
    ],
)
def test_a_damaged_shard_loses_no_rows_unnoticed(tmp_path, damage):
    shard = write_tar(tmp_path / "s.tar", [("a.mp4", b"1" * 2000), ("a.txt", "a"), ("b.mp4", b"1"), ("b.txt", "b")])
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match=r"s\.tar is (not a whole tar|compressed)"):
        rows_of("s.tar")


def test_an_index_lasts_until_its_shard_changes(tmp_path, video, monkeypatch):
    write_tar(tmp_path / "s.tar", [("a.mp4", video), ("a.txt", "old")])
    dataset = load_dataset(DataConfig(csv_path="s.tar", **SIZE))
    before = dataset.stamp(0), dataset.content_digest(0)
    with monkeypatch.context() as patch:
        patch.delattr(tar_index, "_new_index")
        assert rows_of("s.tar") == [("s.tar/a.mp4", "old")]
    other = write_video(tmp_path / "b.mp4", numbered_frames(7)).read_bytes()
    write_tar(tmp_path / "s.tar", [("a.txt", "new"), ("a.mp4", other)])
    assert open_clip(dataset.file(0)).num_frames == 7 and rows_of("s.tar") == [("s.tar/a.mp4", "new")]
    assert not {dataset.stamp(0), dataset.content_digest(0)} & {*before, None}
    write_tar(tmp_path / "s.tar", [("b.mp4", other)])
    assert dataset.stamp(0) is dataset.content_digest(0) is None
    with pytest.raises(BadClip, match=r"s\.tar/a\.mp4.*does not exist"):
        open_clip(dataset.file(0))


def test_a_table_takes_ranges_of_members(tmp_path, video):
    write_tar(tmp_path / "s.tar", [("a.mp4", video)])
    (tmp_path / "t.csv").write_text('path,text,cut\ns.tar/a.mp4,a,"[3, 8]"')
    data = DataConfig(csv_path="t.csv", **SIZE)
    assert frame_numbers(batch_of(load_dataset(data), data, (5, 48, 64)).pixels[0]) == [3, 4, 5, 6, 7]


def test_a_samples_further_members_direct_it(tmp_path, video):
    control = write_video(tmp_path / "c.mp4", numbered_frames(12, first=20)).read_bytes()
    Image.fromarray(numbered_frames(1)[0]).save(tmp_path / "r.png")
    members = [("a.control.mp4", control), ("a.mp4", video), ("a.txt", "a")]
    write_tar(tmp_path / "s.tar", [*members, ("a.references.png", (tmp_path / "r.png").read_bytes())])
    data = DataConfig(csv_path="s.tar", **SIZE)
    dataset = load_dataset(data)
    dataset.companions.update(control_files(dataset, data))
    batch = batch_of(dataset, data, (5, 48, 64))
    assert np.subtract(*map(frame_numbers, (batch.conditions["control"][0], batch.pixels[0]))).tolist() == [20] * 5
    for_sampling = dataset.local_path(dataset.directions[0].references[0], tmp_path / "previews")
    assert for_sampling.read_bytes() == (tmp_path / "r.png").read_bytes()
