"""What adapters compute, and the mistakes around a LoRA. The conformance suite trains and merges one."""

from pathlib import Path

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.cli.main import main
from mindone_opensora.diffusion.loss import DenoisingLoss
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.denoiser import STDiTDenoiser
from mindone_opensora.layers.lora import attach
from mindone_opensora.modeling import loading
from mindone_opensora.weights import lora
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.store import Weights
from tests.flags import overridden

REPOSITORY = Path(__file__).parents[2]
TINY = ["-c", REPOSITORY / "configs/opensora-v1-1/tiny.yaml", "--csv_path", REPOSITORY / "tests/footage/all.csv"]


def run(*arguments):
    return main(overridden(arguments))


def test_a_lora_whose_model_has_gone_says_how_to_name_it(tmp_path, capsys):
    adapter = drawn({"a.lora_A.weight": (2, 3), "a.lora_B.weight": (4, 2)})
    write_folder(
        adapter, {"architectures": ["LoRA"], "lora_alpha": 2, "base_model": str(tmp_path / "gone")}, tmp_path / "lora"
    )
    assert run("sample", "--ckpt_path", tmp_path / "lora", "--captions", "a", "--output_path", tmp_path) == 2
    assert "takes the LoRA as lora_path" in capsys.readouterr().err


def drawn(shapes, **config):
    rng = np.random.default_rng(0)
    tensors = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return Weights("drawn", shapes, tensors.__getitem__, config)


@pytest.mark.slow
@pytest.mark.usefixtures("graph_mode")
def test_adapters_compute_what_their_merged_weights_do():
    """The plain network is compiled first, so the adapted one must not inherit its blocks' graph."""
    architecture = stdit3.STDiT3Config(hidden_size=16, depth=2, num_heads=2, caption_channels=8, model_max_length=4)
    plain, adapted = (loading.build_network(architecture, PORTABLE) for _ in range(2))
    base = drawn(loading.network_shapes(plain))
    adapters = attach(adapted, dict.fromkeys(["attn.qkv", "fc1", "kv_linear"], 2), 8.0, PORTABLE)
    adapter = drawn(loading.network_shapes(adapters), lora_alpha=8.0)
    trained = {id(value) for value in adapted.get_parameters() if value.requires_grad}
    assert trained == {id(value) for _, value in adapters.parameters_and_names()} and len(trained) == 2 * 3 * 4
    loading.load_into(adapters.base, base)
    loading.load_into(adapters, adapter)
    cells = [DenoisingLoss(STDiTDenoiser(network)) for network in (plain, adapted)]
    graphs = [Graph(loss, loss.inputs, dynamic=False) for loss in cells]
    sizes = {"B": 1, "T": 2, "H": 4, "W": 4, "L": 4}
    batch = drawn({field.name: [sizes.get(axis, axis) for axis in field.shape] for field in graphs[0].fields})
    batch = {name: np.abs(batch.read(name)) * 10 for name in batch.shapes}
    losses = []
    for weights in (base, lora.merge(base, adapter)):
        loading.load_into(plain, weights)
        losses.append(to_array(graphs[0](batch)[0]))
    assert abs(losses[0] / losses[1] - 1) > 1e-4
    assert to_array(graphs[1](batch)[0]) == pytest.approx(losses[1], rel=2e-6)


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ({"a.lora_A.weight": (2, 3)}, {"lora_alpha": 1}, "not pairs"),
        ({"a.lora_A.weight": (2, 3), "a.lora_B.weight": (4, 1)}, {"lora_alpha": 1}, "not pairs"),
        ({"a.weight": (4, 3)}, {}, "is no LoRA"),
        ({"a.lora_A.weight": (2, 3), "a.lora_B.weight": (4, 2)}, {}, "does not state lora_alpha"),
        ({"a.lora_A.weight": (2, 5), "a.lora_B.weight": (4, 2)}, {"lora_alpha": 1}, "does not fit"),
    ],
)
def test_a_bad_adapter_is_refused(shapes, config, message):
    with pytest.raises(UserError, match=message):
        lora.merge(drawn({"a.weight": (4, 3)}), drawn(shapes, **config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lora_rank", 2], "needs a model to adapt"),
        (["--lora_alpha", 2], "need lora_rank"),
        (["--vae_checkpoint", REPOSITORY / "tests/reference/checkpoints/hf_folder"], "AutoencoderKL is needed"),
        (["--hidden_size", 64], "multiple of 12"),
    ],
)
def test_a_mistake_gives_status_2(change, message, tmp_path, capsys):
    assert run("train", *TINY, "--output_path", tmp_path, *change) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_target_must_name_a_layer_of_every_block():
    network = loading.build_network(stdit3.PRESETS["tiny"], PORTABLE)
    with pytest.raises(UserError, match=r"Choose among attn\.qkv"):
        attach(network, {"0.attn.qkv": 2}, 2, PORTABLE)
