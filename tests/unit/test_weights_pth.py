import os
import pickle
import pickletools
import tarfile
import zipfile

import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.weights.containers.pth import LEGACY_MAGIC, write_pth
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import write_note
from tests.weight_samples import CHECKPOINTS, arrays_of, assert_same, lazy, memory_below, mutations

ARRAYS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "bf16": np.arange(3).astype(BFLOAT16),
    "scalar": np.array(5, np.int64),
    "empty": np.zeros((2, 0), np.float16),
    "mask": np.array([True, False]),
}
FIRST_LAYER = {
    "features.0.weight": np.arange(54, dtype=np.float32).reshape(2, 3, 3, 3),
    "features.0.bias": np.array([0.5, -1], np.float32),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ours(tmp_path):
    write_pth(tmp_path / "ours.pth", lazy(ARRAYS), write_note({}, None))
    return tmp_path / "ours.pth"


def from_torch(state):
    plain = {name: tensor.detach() for name, tensor in state.items()}
    return {n: t.float().numpy().astype(BFLOAT16) if "bfloat" in str(t.dtype) else t.numpy() for n, t in plain.items()}


def with_pickle(source, target, data):
    """A copy with another data.pkl, and checksums that are right."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))
    return target


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_opens_our_file(torch, ours, mmap):
    state = torch.load(ours, weights_only=True, mmap=mmap)
    assert_same(from_torch(state), ARRAYS)
    assert state["matrix"].data_ptr() % 64 == 0


def test_files_too_large_for_plain_zip(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    write_pth(tmp_path / "f.pth", lazy(ARRAYS), write_note({}, None))
    assert_same(from_torch(torch.load(tmp_path / "f.pth", weights_only=True)), ARRAYS)
    assert_same(arrays_of(open_weights(tmp_path / "f.pth")), ARRAYS)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_what_pytorch_saves(torch, tmp_path, zipped, protocol):
    base = torch.arange(24.0).reshape(2, 3, 4)
    state = torch.nn.BatchNorm1d(2).state_dict() | {
        "permuted": base.permute(2, 0, 1),
        "strided": base[1, 1:, ::2],
        "expanded": base[0, 0].expand(3, 4),
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "empty": base[:0],
    }
    saved = {"state_dict": state, "optimizer": {"state": {0: {"lr": 0.1}}, "betas": [(0.9, None)]}, "size": base.shape}
    torch.save(saved, tmp_path / "f.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(arrays_of(open_weights(tmp_path / "f.ckpt")), from_torch(state))


def early_file(path, arrays, python=3, parameter=None):
    """float32 arrays as PyTorch 0.1 to 0.3 saved them. `parameter` is the operation that makes each a Parameter."""

    def plain(value):
        if isinstance(value, str) and python == 2:
            return pickle.SHORT_BINSTRING + bytes([len(value)]) + value.encode()
        return pickletools.optimize(pickle.dumps(value, 2))[2:-1]

    def group(*items):
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def tensor(key, array):
        storage = group(plain("storage"), b"ctorch\nFloatStorage\n", *map(plain, (key, "cpu", array.size, None)))
        layout = map(plain, (0, array.shape, tuple(stride // 4 for stride in array.strides)))
        data = b"ctorch._utils\n_rebuild_tensor\n" + group(storage + pickle.BINPERSID, *layout) + pickle.REDUCE
        if not parameter:
            return data
        state = group(data, *map(plain, (None, None, True, False)))
        return b"ctorch.nn.parameter\nParameter\n" + plain(()) + parameter + state + pickle.BUILD

    keys = [str(number) for number in range(len(arrays))]
    pairs = [plain(name) + tensor(key, array) for key, (name, array) in zip(keys, arrays.items(), strict=True)]
    if python == 2:
        items = group(b"](" + b"".join(b"](" + pair + b"e" for pair in pairs) + b"e") + pickle.REDUCE
    else:
        items = b")R(" + b"".join(pairs) + pickle.SETITEMS
    system = {"protocol_version": 1001, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    parts = [pickle.dumps(value, 2) for value in (int.from_bytes(LEGACY_MAGIC, "little"), 1001, system)]
    parts += [b"\x80\x02ccollections\nOrderedDict\n" + items + pickle.STOP, pickle.dumps(keys, 2)]
    parts += [array.size.to_bytes(8, "little") + array.tobytes() for array in arrays.values()]
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize("python", [2, 3])
@pytest.mark.parametrize("parameter", [None, pickle.REDUCE, pickle.NEWOBJ])
def test_a_file_as_old_as_torchvisions_vgg_16(torch, tmp_path, python, parameter):
    path = early_file(tmp_path / "vgg16.pth", FIRST_LAYER, python, parameter)
    assert_same(from_torch(torch.load(path, weights_only=True)), FIRST_LAYER)
    assert_same(arrays_of(open_weights(path)), FIRST_LAYER)


def test_a_mutated_early_file_is_refused_or_loads(tmp_path):
    data, refused = early_file(tmp_path / "f.pth", FIRST_LAYER, parameter=pickle.NEWOBJ).read_bytes(), 0
    with memory_below(1 << 24):
        for mutant in mutations(data, 400, seed=4):
            (tmp_path / "mutant.pth").write_bytes(mutant)
            refused += loads(tmp_path / "mutant.pth") is None
    assert 0 < refused < 400


def test_the_tar_format_is_named_and_not_called_damaged(tmp_path):
    with tarfile.open(tmp_path / "f.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    with pytest.raises(UserError, match=r"tar archive.*save it again"):
        open_weights(tmp_path / "f.pth")


def test_a_file_saved_without_checksums(torch, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"x": torch.ones(2)}, tmp_path / "f.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert open_weights(tmp_path / "f.pth").read("x").tolist() == [1, 1]


@pytest.mark.parametrize("ema", [True, False])
def test_the_choice_between_averaged_and_plain_weights(torch, tmp_path, ema):
    torch.save({"ema": {"x": torch.ones(1)}, "state_dict": {"x": torch.zeros(1)}, "epoch": 3}, tmp_path / "f.pth")
    weights = open_weights(tmp_path / "f.pth", ema=ema)
    assert (weights.ema, weights.read("x").tolist()) == (ema, [float(ema)])


def test_files_without_a_usable_state_dict(torch, tmp_path):
    for saved, message in [
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (torch.ones(1), "not hold a state dict"),
        ({"generator": {"x": torch.ones(1)}}, "'generator'"),
        ({"x": torch.ones(1).expand(2**40)}, "larger than its storage"),
    ]:
        torch.save(saved, tmp_path / "f.pth")
        with pytest.raises(UserError, match=message):
            open_weights(tmp_path / "f.pth")


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_a_command_is_refused(tmp_path, ours, zipped, protocol):
    class Touch:
        def __reduce__(self):
            return os.system, (f"touch '{tmp_path / 'ran'}'",)

    payload, path = pickle.dumps(Touch(), protocol), tmp_path / "bad.pth"
    if zipped:
        with_pickle(ours, path, payload)
    else:
        path.write_bytes(pickle.dumps(int.from_bytes(LEGACY_MAGIC, "little"), 2) + payload)
    with pytest.raises(UserError, match=r"refused.*\.system"):
        open_weights(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"}r\xff\xff\xff\xff", id="huge memo index"),
        pytest.param(b"\x8e" + (2**40).to_bytes(8, "little"), id="huge bytes"),
        pytest.param(b"})" + b"\x85" * 20_000 + b"Ns", id="deeply nested key"),
        pytest.param(b"})" + b"q\x00h\x00\x86" * 100 + b"Ns", id="key that doubles"),
    ],
)
def test_pickles_that_exhaust_an_unpickler(tmp_path, ours, body):
    path = with_pickle(ours, tmp_path / "bad.pth", b"\x80\x02" + body + b".")
    with memory_below(1 << 24), pytest.raises(UserError, match=r"bad\.pth"):
        open_weights(path)


@pytest.mark.parametrize("name", ["zip_fp32.pth", "zip_shared_storage.pth"])
def test_one_changed_bit_in_a_tensor_is_an_error(tmp_path, name):
    data = bytearray((CHECKPOINTS / name).read_bytes())
    data[data.index(open_weights(CHECKPOINTS / name).read("t_block.1.bias").tobytes())] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match="checksum"):
        open_weights(tmp_path / name).read("t_block.1.bias")


@pytest.mark.parametrize("name", ["zip_fp32.pth", "legacy_fp32.pth"])
@pytest.mark.parametrize("length", [0, 3, 30, 5000, 70_000, -1])
def test_a_cut_file_is_an_error(tmp_path, name, length):
    (tmp_path / name).write_bytes((CHECKPOINTS / name).read_bytes()[:length])
    with pytest.raises(UserError, match="damaged"):
        open_weights(tmp_path / name)


def loads(path):
    try:
        return arrays_of(open_weights(path))
    except UserError:
        return None


def test_a_mutated_archive_is_refused_or_gives_the_same_tensors(tmp_path, ours):
    results = []
    with memory_below(1 << 24):
        for mutant in mutations(ours.read_bytes(), 600, seed=1):
            (tmp_path / "mutant.pth").write_bytes(mutant)
            results.append(loads(tmp_path / "mutant.pth"))
    assert 0 < results.count(None) < len(results)
    for arrays in filter(None, results):
        assert_same(arrays, ARRAYS)


def test_a_mutated_pickle_with_right_checksums_is_refused_or_loads(tmp_path, ours):
    with zipfile.ZipFile(ours) as archive:
        mutants = mutations(archive.read("archive/data.pkl"), 600, seed=2)
    with memory_below(1 << 24):
        results = [loads(with_pickle(ours, tmp_path / "mutant.pth", mutant)) for mutant in mutants]
    assert 0 < results.count(None) < len(results)


def test_a_mutated_legacy_file_is_refused_or_loads(tmp_path):
    data, refused = (CHECKPOINTS / "legacy_fp32.pth").read_bytes(), 0
    with memory_below(1 << 24):
        for mutant in mutations(data[:1500], 150, seed=3):
            (tmp_path / "mutant.pth").write_bytes(mutant + data[1500:])
            refused += loads(tmp_path / "mutant.pth") is None
    assert 0 < refused < 150
