"""Tables, folders and shards in object storage, against a real server."""

import json
import logging
import os
import time

import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.base import local_cache, remote, waiting
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.loss_masks import loss_masks
from mindone_opensora.data.table import read_table, table_exists
from tests.made_clips import numbered_frames, write_video
from tests.made_shards import pack, write_tar
from tests.unit.test_datasets import fill_folder, filled
from tests.unit.test_loss_masks import batch_of, save_mask
from tests.unit.test_shards import SIZE, first_epoch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("storage")]


@pytest.fixture(autouse=True)
def a_new_host(tmp_path, monkeypatch, storage):
    monkeypatch.setenv(local_cache.FOLDER, str(tmp_path / "local"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def places(storage, tmp_path_factory):
    """The same files in a folder and in a bucket."""
    import pyarrow.parquet

    folder = tmp_path_factory.mktemp("footage")
    fill_folder(folder / "clips", [9, 11, 30], "clip {}")
    pack(folder / "clips", folder / "shards", 2)
    rows = [{"path": f"clips/{n}.mp4", "text": f"clip {n}", "cut": "[1, 8]"} for n in range(3)]
    (folder / "t.csv").write_text("path,text,cut\n" + "".join('{path},{text},"{cut}"\n'.format(**row) for row in rows))
    (folder / "t.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "t.parquet")
    fill_folder(folder / "mixed/深 a+b", [1, 9])
    (folder / "mixed/frames").mkdir()
    for number, frame in enumerate(numbered_frames(6)):
        Image.fromarray(frame).save(folder / f"mixed/frames/{number}.png")
    (folder / "mixed/frames.txt").write_text("frames")
    (folder / "mixed/sub").mkdir()
    write_video(folder / "mixed/sub/b.mp4", numbered_frames(8))
    (folder / "mixed/sub/metadata.csv").write_text("file_name,text\nb.mp4,listed\n")
    (folder / "lists").mkdir()
    (folder / "lists/videos.txt").write_text("0.mp4\n")
    (folder / "lists/prompts.txt").write_text("a prompt\n")
    save_mask(folder / "masks/1.png")
    return str(folder), storage.put(folder)


def test_every_form_of_table_reads_as_it_does_from_a_disk(places):
    for name in ("clips", "clips/", "t.csv", "t.json", "t.parquet", "mixed", "lists", "clips/1.mp4", "shards/*.tar"):
        local, stored = (read_table(DataConfig(csv_path=f"{place}/{name}")) for place in places)
        assert (stored.names, stored.captions, stored.cuts) == (local.names, local.captions, local.cuts)
        assert local.names and not stored.faults and table_exists(f"{places[1]}/{name}")
    assert not table_exists(f"{places[1]}/clip")
    with pytest.raises(UserError, match=f"The table {places[1]}/clip does not exist"):
        read_table(DataConfig(csv_path=f"{places[1]}/clip"))


@pytest.mark.parametrize("name", ["mixed", "t.csv", "shards/part-{000..001}.tar"])
@pytest.mark.long
def test_a_bucket_gives_the_batches_and_digests_of_a_disk(places, name):
    (local, expected), (stored, found) = (first_epoch(f"{place}/{name}") for place in places)
    assert found == expected and not stored.rejected and stored.digest == local.digest
    clips = range(len(local))
    assert list(map(stored.content_digest, clips)) == list(map(local.content_digest, clips))
    assert stored.stamps(clips) == list(map(stored.stamp, clips)) and all(stored.stamps(clips))


@pytest.mark.long
def test_datasets_and_their_masks_may_lie_in_different_places(places):
    disk, bucket = places
    entries = [
        {"path": f"{disk}/lists", "video_folder": f"{bucket}/clips", "loss_mask_path": f"{disk}/masks/1.png"},
        {"path": f"{disk}/clips/1.mp4", "loss_mask_folder": f"{bucket}/masks"},
        {"path": f"{bucket}/shards/part-001.tar", "loss_mask_path": f"{bucket}/masks/1.png"},
    ]
    data = DataConfig(datasets=entries, **SIZE)
    dataset = load_dataset(data)
    expected = [f"{bucket}/clips/0.mp4", f"{disk}/clips/1.mp4", f"{bucket}/shards/part-001.tar/2.mp4"]
    assert list(map(dataset.address, range(3))) == expected and dataset.sizes[:, 0].tolist() == [9, 11, 30]
    dataset.companions["loss_mask"] = loss_masks(dataset, data)
    batch = batch_of(dataset, data, (5, 48, 64), clips=(0, 1, 2))
    assert not batch.failures and (batch.conditions["loss_mask"][..., 0] == 0).mean() == 0.25


def test_a_cache_that_is_filled_from_shards_in_a_bucket_serves_their_folder(places, tmp_path):
    disk, bucket = places
    written = [filled(DataConfig(csv_path=path, **SIZE), tmp_path) for path in (f"{bucket}/shards", f"{disk}/clips")]
    assert written[0][0] == 3 and written[0][1] > 3 and written[1] == (0, 0)


def test_only_what_lies_under_the_named_folder_is_opened(places, proxy, storage, tmp_path, script):
    disk, bucket = places
    inside = storage.new_folder()
    outside = f"{bucket}/clips/0.mp4"
    upwards = f"../{outside.removeprefix('s3://clips/')}"
    names = [outside, upwards, upwards.replace("/", "\\"), f"a.tar/../{upwards}", f"{disk}/clips/0.mp4"]
    names += [f"{inside}-beside/a.mp4", "s3://other/a.mp4", f"{proxy.endpoint}/a.mp4", f"file://{disk}/clips/0.mp4"]
    names += [f"{proxy.endpoint}/a.mp4?Signature=hunter2", inside.replace("//", "//key:hunter2@") + "/a.mp4"]
    rows = [{"path": name} for name in names] + [{"path": "a.mp4", "loss_mask": name} for name in names]
    rows += [{"path": "list.mp4"}, {"path": "a.mp4"}, {"path": f"{inside}/a.mp4"}, {"path": "x/../a.mp4"}]
    (own := tmp_path / "own").mkdir()
    write_video(own / "a.mp4", numbered_frames(6))
    (own / "list.mp4").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{proxy.endpoint}/a.ts\n")
    (own / "t.json").write_text(json.dumps([row | {"text": "a"} for row in rows]))
    storage.put(own, inside)
    for table in (f"{inside}/t.json", f"{own}/t.json --video_folder {inside}"):
        printed = script("scan", f"{table} --json")
        usable = [clip["usable"] for clip in json.loads(printed.out)["clips"]]
        assert usable == [False] * (len(rows) - 3) + [True] * 3 and "hunter2" not in printed.out + printed.err
    own_name = inside.rpartition("/")[2]
    assert not [path for _, path, _ in proxy.requests if own_name not in path or "beside" in path or ".." in path]

    proxy.requests.clear()
    (own / "t.csv").write_text(f"path,text\n{outside},a\na.mp4,a\n")
    assert load_dataset(DataConfig(csv_path=str(own / "t.csv"), **SIZE)).names == ["a.mp4"] and not proxy.requests


@pytest.mark.long
def test_a_hundred_shards_are_indexed_from_their_headers_and_only_once(storage, proxy, tmp_path):
    facts = json.dumps({"num_frames": 9, "height": 48, "width": 64})
    sample = [("mp4", os.urandom(200_000)), ("txt", "a"), ("json", facts)]
    shard = write_tar(tmp_path / "s.tar", [(f"{n}.{end}", data) for n in range(3) for end, data in sample])
    folder = storage.new_folder()
    list(remote.in_threads(lambda number: remote.upload(shard, f"{folder}/part-{number:03d}.tar"), range(100)))
    data = DataConfig(csv_path=f"{folder}/part-{{000..099}}.tar", **SIZE)
    shares = []
    for _ in range(2):
        proxy.requests.clear()
        assert len(load_dataset(data)) == 300
        shares.append(sum(size for _, path, size in proxy.requests if path.endswith(".tar")) / shard.stat().st_size)
    print(f"Of the shards, {shares[0]:.1f}% were read, and then {shares[1]:.1f}% in {len(proxy.requests)} requests.")
    assert 0 < shares[0] < 10 and shares[1] == 0


@pytest.mark.long
def test_a_folders_captions_and_sizes_are_remembered_until_they_change(storage, proxy, tmp_path):
    fill_folder(tmp_path / "clips", [1] * 30, "still {}")
    data = DataConfig(csv_path=storage.put(tmp_path / "clips"), **SIZE)
    before = load_dataset(data)
    proxy.requests.clear()
    assert load_dataset(data).digest == before.digest and len(proxy.requests) < 15
    assert before.stamps(range(30)) == list(map(before.stamp, range(30)))
    (tmp_path / "new").write_text("changed")
    remote.upload(tmp_path / "new", f"{data.csv_path}/0.txt")
    remote.upload(write_video(tmp_path / "new.mp4", numbered_frames(6)), f"{data.csv_path}/0.png")
    after = load_dataset(data)
    assert (after.captions[0], after.sizes[0, 0]) == ("changed", 6)


def sized_table(places, tmp_path, names, **settings):
    rows = "".join(f"{name},a,9,48,64\n" for name in names)
    (tmp_path / "t.csv").write_text(f"path,text,num_frames,height,width\n{rows}")
    data = DataConfig(csv_path=str(tmp_path / "t.csv"), video_folder=places[1], max_bad_clips=5, **SIZE | settings)
    return load_dataset(data), data


def test_a_wait_for_the_server_is_named_and_is_no_hung_decoder(places, proxy, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "_PATIENCE", 0.1)
    dataset, data = sized_table(places, tmp_path, ["clips/0.mp4", "clips/1.mp4"], decode_timeout=4)
    faults = [503, "drop", 6.0]
    proxy.fault = lambda *_: faults.pop() if faults else None
    with caplog.at_level(logging.INFO):
        batch = batch_of(dataset, data, (5, 48, 64))
    assert batch.clips == (0,) and not (batch.failures or faults)
    assert "Waiting for the storage" in caplog.text and "Trying once more" not in caplog.text


@pytest.mark.parametrize(("fault", "error"), [(404, remote.StorageAway), (403, remote.StorageError)])
def test_a_server_that_stays_away_makes_no_bad_clips(places, proxy, tmp_path, monkeypatch, fault, error):
    monkeypatch.setenv(remote.TIMEOUT, "0.5")
    dataset, data = sized_table(places, tmp_path, ["shards/part-000.tar/0.mp4", "clips/1.mp4", "clips/absent.mp4"])
    with Loader(dataset, data, 0) as loader:
        proxy.fault = lambda *_: fault
        for clip in (0, 1):
            with pytest.raises(error):
                next(loader.load([MicroBatch(0, 0, (5, 48, 64), (clip,))]))
            with pytest.raises(error):
                dataset.content_digest(clip)
        assert not loader.bad_clips
        proxy.fault = lambda *_: None
        next(loader.load([MicroBatch(0, 0, (5, 48, 64), (0, 1, 2))]))
        assert loader.bad_clips == {"clips/absent.mp4": "the file does not exist"}


@pytest.mark.long
def test_a_loader_that_is_closed_does_not_wait_for_the_server(places, proxy, tmp_path, monkeypatch):
    dataset, data = sized_table(places, tmp_path, ["clips/0.mp4"])
    proxy.requests.clear()
    proxy.fault = lambda *_: 503
    with Loader(dataset, data, 0) as loader:
        read = loader._start(MicroBatch(0, 0, (5, 48, 64), (0,)), 0, 0)
        while not (proxy.requests or read.done()):
            time.sleep(0.05)
    assert type(read.exception()).__name__ == "CancelledError"
