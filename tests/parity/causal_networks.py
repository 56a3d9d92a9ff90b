"""The networks of the CausalVAE cases, with formula weights."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindone_opensora.modeling import loading
from mindone_opensora.weights.containers.pth import write_pth
from mindone_opensora.weights.store import tensors_of, write_note
from tests.parity.networks import formula_weights
from tests.reference_cases import Case, find_cases


def cases(kind):
    """A case here may hold several models, so its size does not decide whether it is slow."""
    found = find_cases("causalvae", lambda meta: meta.get("kind") == f"causalvae_{kind}")
    return pytest.mark.parametrize("case", found, ids=[case.path.stem for case in found])


def part(case, name):
    """One model of a case, as a case of its own."""
    if not isinstance(case["manifest"], dict):
        return case
    return Case(case.path, {**case.meta, "manifest": case["manifest"][name], "config": case["config"].get(name, {})})


def lpips_weights(case):
    """Plain formula weights would leave the deep stages without a say."""
    plain = formula_weights(part(case, "lpips"))

    def read(name):
        values = plain.read(name)
        return np.abs(values) if name.startswith("lin") else values * np.float32(1.5 if "weight" in name else 1)

    return dataclasses.replace(plain, read=read)


def write_lpips(folder, weights):
    """A folder with VGG-16 under torchvision's names, and the linear layers in a PyTorch file."""
    tensors = tensors_of(weights)
    folder.mkdir()
    vgg = {f"features.{name.split('.', 2)[2]}": t.read() for name, t in tensors.items() if name.startswith("net.")}
    save_file(vgg | {"head.fc.bias": np.zeros(3, np.float32)}, folder / "model.safetensors")
    write_pth(folder / "vgg.pth", {n: t for n, t in tensors.items() if n.startswith("lin")}, write_note({}, None))
    return str(folder)


def filled(network, weights):
    assert loading.network_shapes(network) == weights.shapes
    return loading.load_into(network, weights)


def key_of(case):
    return json.dumps([case["config"], case["manifest"], case["weight_seed"]], sort_keys=True)
