"""What the host holds of a model's weights. tools/rehearse.py measures the same at full size."""

import tracemalloc

import numpy as np
import pytest

from mindone_opensora.backend import graph
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.encoders import t5
from mindone_opensora.modeling import loading
from mindone_opensora.planning.memory import as_on_a_card
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.sources import open_weights
from tests.distributed.jobs import TABLE

ENCODER = t5.T5Config(vocab_size=200_001, d_model=64, d_kv=8, d_ff=8, num_layers=1, num_heads=1)


def test_a_large_tensor_reaches_a_card_without_being_whole_in_its_stored_type(tmp_path):
    drawn = loading.new_weights(ENCODER, 0)
    write_folder(drawn, loading.describe_architecture(ENCODER), tmp_path)
    weights, network = open_weights(str(tmp_path)), loading.build_network(ENCODER, as_on_a_card("bf16"))
    tracemalloc.start()  # it sees NumPy's arrays
    loading.load_into(network, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = drawn.read("shared.weight").astype(BFLOAT16)
    assert np.array_equal(graph.to_array(network.shared.weight), expected.astype(np.float32))
    assert expected.nbytes < peak < 1.5 * expected.nbytes


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_the_host_makes_no_copy_of_what_it_sends_to_a_card(precision, monkeypatch):
    dtype = as_on_a_card(precision).dtype
    values = np.ones(3, graph.host_type(dtype))
    kept = graph.uploaded(values, dtype)
    monkeypatch.setattr(graph.device, "current", lambda: "Ascend")
    monkeypatch.setattr(graph, "to_device", lambda tensor: tensor)
    sent = graph.uploaded(values, dtype)
    values[0] = 2
    assert (sent.dtype, graph.to_array(sent)[0], graph.to_array(kept)[0]) == (dtype, 2, 1)


@pytest.mark.slow
def test_beside_a_cache_no_validation_needs_the_text_encoder(script, tmp_path, monkeypatch):
    seen, write_previews = [], Denoising.write_previews

    def watching(objective, *arguments):
        was_loaded = objective.model.text._network is not None
        write_previews(objective, *arguments)
        seen.append((was_loaded, objective.model.text._network is not None))

    monkeypatch.setattr(Denoising, "write_previews", watching)
    small = "-c wan/tiny-t2v --num_frames 1 --image_size 32 32 --train_steps 1 --val_steps 1 --val_batches 1"
    paths = {
        "csv_path": TABLE,
        "val_csv_path": TABLE,
        "cache_folder": tmp_path / "cache",
        "output_path": tmp_path / "run",
    }
    script("train", small, *(f"--{name}={path}" for name, path in paths.items()))
    assert seen == [(False, False), (False, False)]
