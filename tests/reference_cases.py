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
# With OPENSORA_PARITY=bf16 the networks run on a card, real or virtual, with the kernels that training uses there.
IN_BF16 = os.environ.get("OPENSORA_PARITY") == "bf16"
BF16_MARGIN = 3  # how many times PyTorch's own bf16 error a result may then be off


class Expected(np.ndarray):
    """A stored result, and how much more than in fp32 it may be missed by. Its slices and views keep that."""

    def __array_finalize__(self, source):
        self.extra_largest, self.extra_norm = (getattr(source, name, 0.0) for name in ("extra_largest", "extra_norm"))


@cache
def bf16_errors():
    """For each case and result, PyTorch's largest error in bf16 and that error's L2 norm."""
    return json.loads((BUNDLED / "bf16_errors.json").read_text())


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
        tensors = load_file(self.path.with_suffix(".safetensors"))
        for key in tensors if IN_BF16 else ():
            if not key.startswith("in."):
                tensors[key] = tensors[key].view(Expected)
                tensors[key].extra_largest, tensors[key].extra_norm = self.allowance(key)
        return tensors

    def allowance(self, key):
        """What bf16 adds to the fp32 tolerances. A result that no network made has no entry, and gains nothing."""
        errors = bf16_errors().get(f"{self.path.parent.name}/{self.path.stem}", {}) if IN_BF16 else {}
        return [BF16_MARGIN * error for error in errors.get(key, (0.0, 0.0))]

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
    long = [pytest.mark.slow, pytest.mark.long]
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=c.path.stem, marks=long if c.full_size else []) for c in cases]
    )


def _note(name, gap, fp32_part, bf16_part):
    """OPENSORA_PARITY_LOG names a file that gets each gap as a multiple of PyTorch's."""
    if bf16_part > fp32_part and (path := os.environ.get("OPENSORA_PARITY_LOG")):
        with open(path, "a") as log:
            print(f"{BF16_MARGIN * gap / bf16_part:.2f}", os.environ["PYTEST_CURRENT_TEST"], name, file=log)


def assert_close(actual, expected, tolerance=1e-4, absolute=0.0, name="", like=None):
    """The largest difference, relative to the largest expected magnitude.

    In bf16, a value that is not stored itself is allowed as much as the stored result that it is `like`.
    """
    extra = getattr(expected if like is None else like, "extra_largest", 0.0)
    actual = actual.asnumpy().astype(np.float64) if hasattr(actual, "asnumpy") else np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    gap, allowed = np.abs(actual - expected).max(), tolerance * np.abs(expected).max() + absolute
    _note(name, gap, allowed, extra)
    assert gap <= allowed + extra, f"{name}: off by {gap:.3g}, allowed {allowed + extra:.3g}"


def assert_near(actual, expected, tolerance, name=""):
    """By the L2 norm, since rounding can tip single ReLUs and pooling choices."""
    extra, expected = getattr(expected, "extra_norm", 0.0), np.asarray(expected)
    gap, allowed = np.linalg.norm(np.reshape(actual, expected.shape) - expected), tolerance * np.linalg.norm(expected)
    _note(name, gap, allowed, extra)
    assert gap <= allowed + extra, f"{name}: off by {gap:.3g}, allowed {allowed + extra:.3g}"
