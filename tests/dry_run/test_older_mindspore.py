"""The Ascend path compiles on the other versions of MindSpore that the package accepts."""

import json
import re
import subprocess
import sys

import pytest

from mindone_opensora.backend import standins
from tests.distributed.jobs import ROOT, environment
from tests.environments import overlay

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))]
OLDEST = re.search(r'"mindspore>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
PROGRAM = """
import json, sys
import mindspore

from mindone_opensora.backend import card
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.load import Layer, read_layers, resolve, train_schema

layers = read_layers(sys.argv[1])
config = resolve(train_schema(layers), [*layers, Layer("test", {"dtype": "bf16", "jit_level": "O1"})])
shape = max((shape for _, shapes in config.data.batch_shapes() for shape in shapes), key=lambda shape: shape.frames)
report = dry_run(config, [shape], with_vae=sys.argv[2] == "True")
print(json.dumps([mindspore.__version__, card.matching_cann_version(), report.kernels]))
"""
CANN = {"2.7.1": "8.3", "2.8.0": "8.5", "2.9.0": "9.0"}
LONG_RUNS = [(OLDEST, name, True) for name in ("wan/tiny-t2v", "cogvideox/tiny-t2v", "opensora-v1-2/tiny")]
LONG_RUNS += [(version, "wan/tiny-t2v", False) for version in standins.MINDSPORE_VERSIONS[1:-1]]


@pytest.mark.parametrize(
    ("version", "config", "with_vae"),
    [(OLDEST, "wan/tiny-t2v", False), *(pytest.param(*run, marks=pytest.mark.long) for run in LONG_RUNS)],
)
def test_a_training_step_passes_the_dry_run(version, config, with_vae):
    variables = environment(PYTHONPATH=f"{overlay(f'mindspore=={version}')}:{ROOT}")
    command = [sys.executable, "-c", PROGRAM, config, str(with_vae)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    loaded, cann, kernels = json.loads(done.stdout.splitlines()[-1])
    assert (loaded, cann) == (version, CANN[version])
    assert kernels["FlashAttentionScore"] >= kernels["FlashAttentionScoreGrad"] > 0
    assert any("Adam" in name for name in kernels)
