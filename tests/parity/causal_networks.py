"""The networks of the CausalVAE cases, with formula weights."""

import dataclasses
import json

import numpy as np
import pytest

from mindone_opensora.recipes import loading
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


def filled(network, weights):
    assert loading.network_shapes(network) == weights.shapes
    return loading.load_into(network, weights)


def key_of(case):
    return json.dumps([case["config"], case["manifest"], case["weight_seed"]], sort_keys=True)


def assert_near(actual, expected, tolerance, name=""):
    """By the L2 norm, since rounding can tip single ReLUs and pooling choices."""
    gap = np.linalg.norm(np.reshape(actual, expected.shape) - expected)
    assert gap <= tolerance * np.linalg.norm(expected), f"{name}: off by {gap:.3g} of {np.linalg.norm(expected):.3g}"
