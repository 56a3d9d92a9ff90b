"""Finds the cases in $OPENSORA_REFERENCE and compares results with them."""

import importlib.util
import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

BUNDLED = Path(__file__).parent / "reference"
ROOT = Path(os.environ.get("OPENSORA_REFERENCE") or BUNDLED).resolve()
SLOW_PARAMETER_COUNT = 10_000_000


@cache
def weight_formula():
    source = ROOT / "weights.py" if (ROOT / "weights.py").exists() else BUNDLED / "weights.py"
    spec = importlib.util.spec_from_file_location("reference_weights", source)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass
class Case:
    path: Path
    meta: dict

    def __getitem__(self, key):
        return self.meta[key]

    @cached_property
    def tensors(self):
        return load_file(self.path.with_suffix(".safetensors"))

    @cached_property
    def manifest(self):
        return json.loads((ROOT / self["manifest"]).read_text())

    @property
    def full_size(self):
        return "manifest" in self.meta and sum(map(np.prod, self.manifest.values())) > SLOW_PARAMETER_COUNT


def find_cases(folder, matches):
    """Cases are recognised by their contents, never by their file names. Finding none is an error."""
    found = [
        Case(path, json.loads(path.read_text(encoding="utf-8"))) for path in sorted((ROOT / folder).glob("*.json"))
    ]
    found = [case for case in found if matches(case.meta)]
    assert found, f"no matching case in {ROOT / folder}"
    return found


def each_case(folder, *kinds, having=None, upstream=None):
    """Parametrise `case` over the cases of the given kinds, or with the given top-level key."""

    def matches(meta):
        return (
            (not kinds or meta.get("kind") in kinds)
            and (having is None or having in meta)
            and upstream in (None, meta.get("upstream"))
        )

    cases = find_cases(folder, matches)
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=c.path.stem, marks=[pytest.mark.slow] if c.full_size else []) for c in cases]
    )


def assert_close(actual, expected, tolerance=1e-4, absolute=0.0, name=""):
    """The largest difference, relative to the largest expected magnitude."""
    actual = actual.asnumpy() if hasattr(actual, "asnumpy") else np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    gap, allowed = np.abs(actual - expected).max(), tolerance * np.abs(expected).max() + absolute
    assert gap <= allowed, f"{name}: off by {gap:.3g}, allowed {allowed:.3g}"
