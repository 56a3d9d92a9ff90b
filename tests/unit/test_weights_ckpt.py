import os

import mindspore as ms
import numpy as np
import pytest
from mindspore.train import serialization
from mindspore.train.checkpoint_pb2 import Checkpoint

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.weights.containers import ckpt
from mindone_opensora.weights.identify import check_tensors, identify
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import write_note
from tests.weight_samples import CHECKPOINTS, arrays_of, assert_same, lazy, manifest, memory_below, mutations

ARRAYS = {
    "long": np.arange(700, dtype=np.float32).reshape(7, 100),
    "bf16": np.arange(3).astype(BFLOAT16),
    "scalar": np.array(5, np.int32),
    "mask": np.array([True, False]),
}


def mindspore_saves(path, arrays, **options):
    def tensor(array):
        return ms.Tensor(array.astype(np.float32), ms.bfloat16) if array.dtype == BFLOAT16 else ms.Tensor(array)

    ms.save_checkpoint([{"name": name, "data": tensor(array)} for name, array in arrays.items()], str(path), **options)
    path.chmod(0o600)
    return path


def entries(path):
    return Checkpoint.FromString(path.read_bytes()).value


@pytest.mark.parametrize("crc_check", [False, True])
def test_what_mindspore_saves(tmp_path, monkeypatch, crc_check):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)  # in KiB
    path = mindspore_saves(tmp_path / "f.ckpt", ARRAYS, crc_check=crc_check, append_dict={"epoch_num": 3, "text": "hi"})
    assert path.read_bytes().count(b"long") == 3
    assert_same(arrays_of(open_weights(path)), ARRAYS)


def test_mindspore_opens_our_file(tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt, "SLICE_BYTES", 1024)
    ckpt.write_ckpt(tmp_path / "f.ckpt", lazy(ARRAYS), write_note({"depth": 2}, True))
    loaded = ms.load_checkpoint(str(tmp_path / "f.ckpt"), crc_check=True)
    assert loaded["bf16"].dtype == ms.bfloat16
    assert_same(
        {name: np.frombuffer(p.get_bytes(), ARRAYS[name].dtype).reshape(p.shape) for name, p in loaded.items()}, ARRAYS
    )
    weights = open_weights(tmp_path / "f.ckpt")
    assert_same(arrays_of(weights), ARRAYS)
    assert (weights.config, weights.ema) == ({"depth": 2}, True)


def test_a_scalar_of_older_releases(tmp_path):
    message = Checkpoint()
    message.value.add(tag="x", tensor={"dims": [0], "tensor_type": "Int8", "tensor_content": b"\x05"})
    (tmp_path / "f.ckpt").write_bytes(message.SerializeToString())
    assert_same(arrays_of(open_weights(tmp_path / "f.ckpt")), {"x": np.array(5, np.int8)})


@pytest.mark.parametrize("mode", ["AES-GCM", "AES-CBC"])
def test_an_encrypted_file_is_refused(tmp_path, mode):
    with pytest.raises(UserError, match="encrypted"):
        open_weights(mindspore_saves(tmp_path / "f.ckpt", ARRAYS, enc_key=bytes(16), enc_mode=mode))


def test_every_cut_of_our_file_is_an_error(tmp_path):
    path = tmp_path / "f.ckpt"
    ckpt.write_ckpt(path, lazy({name: ARRAYS[name] for name in ("bf16", "scalar")}), write_note({}, None))
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(UserError, match="truncated or damaged"):
            open_weights(path)


def test_a_cut_between_the_slices_of_a_tensor_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)
    path = mindspore_saves(tmp_path / "f.ckpt", ARRAYS)
    path.write_bytes(Checkpoint(value=entries(path)[:2]).SerializeToString())
    with pytest.raises(UserError, match="does not fit its shape"):
        open_weights(path)


@pytest.mark.parametrize("name", ["port_converted.ckpt", "port_trained.ckpt"])
def test_a_cut_between_entries_never_passes_for_a_smaller_model(tmp_path, name):
    from mindone_opensora.modeling.loading import described_network, network_shapes

    values, known = entries(CHECKPOINTS / name), {}
    for count in range(1, len(values)):
        (tmp_path / name).write_bytes(Checkpoint(value=values[:count]).SerializeToString())
        weights = open_weights(tmp_path / name)
        with pytest.raises(UserError, match="truncated"):
            kind, config = identify(weights)
            if str(config) not in known:
                known[str(config)] = network_shapes(described_network(kind, config))
            check_tensors(weights, known[str(config)], ["rope.freqs"])


def resume_state(shapes, frozen):
    state = {name: np.zeros(1, np.float32) for name in ("beta1_power", "global_step", "scale_sense", "updates")}
    for value, prefix in enumerate(["", "adam_m.", "adam_v.", "ema."]):
        for name, shape in shapes.items():
            if not (prefix and name in frozen):
                state[f"{prefix}network.{name.replace('_norm.weight', '_norm.gamma')}"] = np.full(shape, value, "f4")
    return state


@pytest.mark.parametrize("ema", [True, False])
def test_a_resume_file_of_the_old_port(tmp_path, ema):
    shapes, frozen = manifest("stdit3_checkpoint"), ("rope.freqs", "y_embedder.y_embedding", "t_block.1.bias")
    counters = {"epoch_num": 1, "cur_step": 6, "loss_scale": 1.0}
    path = mindspore_saves(tmp_path / "train_resume.ckpt", resume_state(shapes, frozen), append_dict=counters)
    weights = open_weights(path, ema=ema)
    assert weights.ema is ema
    assert_same(arrays_of(weights), {n: np.full(s, 3 * (ema and n not in frozen), "f4") for n, s in shapes.items()})


def test_a_resume_file_cut_inside_its_averages_is_not_filled_with_plain_weights(tmp_path):
    shapes = manifest("stdit3_checkpoint")
    state = dict(list(resume_state(shapes, ()).items())[:-1])
    with pytest.raises(UserError, match=r"Missing \(1\)"):
        check_tensors(open_weights(mindspore_saves(tmp_path / "train_resume.ckpt", state)), shapes)


def test_the_old_port_tells_averaged_weights_by_a_file_name(tmp_path, caplog):
    averaged = mindspore_saves(tmp_path / "STDiT3-s5.ckpt", ARRAYS)
    assert open_weights(averaged).ema is None
    plain = mindspore_saves(tmp_path / "STDiT3-s5_nonema.ckpt", ARRAYS)
    assert (open_weights(averaged).ema, open_weights(plain).ema) == (True, False)
    assert open_weights(averaged, ema=False).ema is True
    assert "only the averaged" in caplog.text


@pytest.mark.parametrize("crc_check", [False, True])
def test_a_mutated_file_is_refused_or_loads(tmp_path, crc_check):
    small = ARRAYS | {"long": ARRAYS["long"][:2, :3]}
    path, refused = mindspore_saves(tmp_path / "f.ckpt", small, crc_check=crc_check), 0
    with memory_below(1 << 24):
        for mutant in mutations(path.read_bytes(), 600, seed=4):
            path.write_bytes(mutant)
            try:
                arrays = arrays_of(open_weights(path))
            except UserError:
                refused += 1
                continue
            if b"crc_num" in mutant:  # a cut takes the checksum with it
                assert_same(arrays, small)
    assert 0 < refused < 600
