import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest
from mindone_opensora.base.tensorfile import BFLOAT16, TensorFile, write_tensors
from tests.weight_samples import arrays_of, assert_same, memory_below, save

ARRAYS = {
    "transposed": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float16),
    "名前": np.array([True, False, True]),
}


def test_the_safetensors_package_agrees_in_both_directions(tmp_path):
    assert_same(load_file(save(tmp_path / "ours", ARRAYS)), ARRAYS)
    save_file({name: array.copy() for name, array in ARRAYS.items()}, tmp_path / "theirs", {"key": "value"})
    file = TensorFile(tmp_path / "theirs")
    assert_same(arrays_of(file), ARRAYS)
    assert file.metadata == {"key": "value"}


def test_a_range_of_bf16_elements(tmp_path):
    file = TensorFile(save(tmp_path / "f", {"x": np.arange(12).reshape(3, 4).astype(BFLOAT16)}))
    assert file.read_range("x", 3, 6).astype(int).tolist() == [3, 4, 5]
    with pytest.raises(IndexError):
        file.read_range("x", 3, 13)
    with pytest.raises(UserError, match="no tensor y"):
        file.read("y")


def test_writing_returns_the_digest_respects_the_umask_and_streams(tmp_path):
    previous, path = os.umask(0o027), tmp_path / "f"
    try:
        with memory_below(1.5 * 2**20):
            digest = write_tensors(
                path, {str(i): ((2**20,), "uint8") for i in range(8)}, lambda _: np.ones(2**20, "u1")
            )
    finally:
        os.umask(previous)
    assert digest == file_digest(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def full_disk(name):
        raise OSError(28, "No space left on device")

    path = save(tmp_path / "f", ARRAYS)
    with pytest.raises(OSError, match="No space"):
        write_tensors(path, {"x": ((1,), "float32")}, full_disk)
    with pytest.raises(ValueError, match="float64"):
        write_tensors(path, {"x": ((1,), "float32")}, lambda _: np.zeros(1))
    assert list(tmp_path.iterdir()) == [path]
    assert_same(load_file(path), ARRAYS)


def test_every_truncation_is_an_error_even_after_opening(tmp_path):
    path = save(tmp_path / "f", ARRAYS)
    opened = TensorFile(path)
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(UserError, match="truncated or damaged"):
            TensorFile(path)
    with pytest.raises(UserError, match="truncated or damaged"):
        opened.read("scalar")


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"x": None},
        {"x": {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]}},
        {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}},
        {"x": {"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]}},
        {"x": {"dtype": "F8_E8M0", "shape": [4], "data_offsets": [0, 4]}},
        {name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} for name in "xy"},
        {"__metadata__": [1], "x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
    ],
)
def test_invalid_headers_name_the_file(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "odd.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(UserError, match=r"odd\.safetensors"):
        TensorFile(tmp_path / "odd.safetensors")
