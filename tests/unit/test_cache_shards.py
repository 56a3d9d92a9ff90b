"""Entries in shards: their precision, and what a kill or damage leaves of them."""

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

from mindone_opensora import UserError
from mindone_opensora.data.cache import store as cache_store
from mindone_opensora.data.cache.entries import CacheKey, Entry, pack, unpack
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.data.cache.store import Store
from tests.unit.test_data_cache import Project, compress

NORMAL = np.random.default_rng(0).standard_normal(4000).astype(np.float32)
KEYS = [CacheKey("text", f"caption {number}", "encoder") for number in range(20)]


@pytest.mark.parametrize(
    ("values", "may_round", "bytes_each", "is_exact"),
    [
        (NORMAL, True, 2, False),
        (NORMAL, False, 4, True),
        ((1e20 * NORMAL).astype(bfloat16).astype(np.float32), False, 2, True),
        (NORMAL.astype(np.float16).astype(np.float32), False, 2, True),
        (np.append(NORMAL, np.float32(70_001)), True, 4, True),  # beyond fp16
        (NORMAL * np.float32(1e-6), True, 4, True),  # of which fp16 keeps few digits
    ],
)
def test_values_take_half_the_room_unless_that_would_harm_them(values, may_round, bytes_each, is_exact):
    pixels = np.arange(6, dtype=np.uint8)
    packed = pack(KEYS[0], Entry(values, {"fps": 8}, {"more": values, "pixels": pixels}), may_round)
    entry = unpack(KEYS[0], packed.data)
    assert len(packed.data) // (2 * len(values)) == bytes_each and packed.is_rounded != is_exact
    for stored in (entry.values, entry.extras["more"]):
        assert stored.dtype == np.float32 and np.array_equal(stored, values) == is_exact
        np.testing.assert_allclose(stored, values, rtol=2**-11, atol=2**-24)
    assert entry.facts == {"fps": 8} and entry.extras["pixels"].tobytes() == pixels.tobytes()
    assert unpack(KEYS[1], packed.data) is None


def test_fp32_takes_no_rounded_entry_and_a_run_in_half_precision_keeps_its_own(tmp_path):
    project = Project(tmp_path)

    def moments(precision, cached=True):
        project.options["cache_dtype"] = precision
        (batch,) = project.batches(1, cached)
        return batch.moments if cached else compress(batch.pixels)

    project.options["cache_dtype"] = "half"
    project.fill()
    rounded, exact = moments("half"), moments("fp32", cached=False)
    assert not np.array_equal(rounded, exact)
    with pytest.raises(UserError, match="missing"):
        project.check()
    assert project.fill() == (3, 3)
    assert np.array_equal(moments("fp32"), exact) and np.array_equal(moments("half"), rounded)


@pytest.fixture
def files(tmp_path):
    files = CacheFiles(tmp_path)
    with Store(files, may_round=False).writer() as writer:
        for number, key in enumerate(KEYS):
            writer.write(key, Entry(NORMAL + number, {}))
    return files


def readable(files):
    store = Store(files, may_round=False)
    entries = [store.read(key) for key in KEYS]
    assert all(entry is None or np.array_equal(entry.values, NORMAL + n) for n, entry in enumerate(entries))
    return [entry is not None for entry in entries], store.holds(np.array([key.number for key in KEYS], np.uint64))


@pytest.mark.parametrize("torn", ["data", "index"])
def test_a_kill_costs_only_the_entry_that_was_being_written(files, torn):
    (path,) = files.on_disk.glob(f"shards/*.{torn}")
    os.truncate(path, path.stat().st_size - 5)
    read, held = readable(files)
    assert read == held.tolist() == [True] * 19 + [False]


def test_an_entry_can_be_read_before_its_writer_ends(tmp_path):
    files = CacheFiles(tmp_path)
    with Store(files, may_round=False).writer() as writer:
        writer.write(KEYS[0], Entry(NORMAL[:4], {}))
        assert np.array_equal(Store(files, may_round=False).read(KEYS[0]).values, NORMAL[:4])


def test_a_garbled_index_never_gives_wrong_values(files):
    (path,) = files.on_disk.glob("shards/*.index")
    whole = path.read_bytes()
    for place in range(16, 16 + 24):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        assert readable(files)[0] == [False] + [True] * 19
    path.write_bytes(whole.replace(b"0002", b"0003", 1))
    with pytest.raises(UserError, match="later release"):
        readable(files)


def test_a_full_shard_is_followed_by_another_and_an_entry_takes_one_read(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_store, "SHARD_BYTES", 5 * NORMAL.nbytes)
    files, reads = CacheFiles(tmp_path), []
    with Store(files, may_round=False).writer() as writer:
        for number, key in enumerate(KEYS):
            writer.write(key, Entry(NORMAL + number, {}))
    assert len(files.sizes("shards")) == 2 * 4 and all(readable(files)[0])
    read = files.read
    monkeypatch.setattr(files, "read", lambda name, *place: reads.append(name) or read(name, *place))
    store = Store(files, may_round=False)
    assert len(reads) == 4 and all(name.endswith(".index") for name in reads)
    assert store.read(KEYS[7]) and len(reads) == 5
