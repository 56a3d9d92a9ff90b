"""Every container converts and gives upstream's output, in a process that cannot import PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.weights.containers import WEIGHT_SUFFIXES
from mindone_opensora.weights.sources import open_weights
from tests.reference_cases import ROOT, assert_close, find_cases

CASES = {case["kind"]: case for case in find_cases("checkpoints", lambda meta: "kind" in meta)}
CONTAINERS = [
    path
    for path in sorted((ROOT / "checkpoints").iterdir())
    if path.is_dir() or (path.name.endswith(WEIGHT_SUFFIXES) and not path.with_suffix(".json").exists())
]

# One network is compiled. Each container is loaded in full, and lends its weights to that network.
SCRIPT = """
import sys
sys.modules["torch"] = None

from pathlib import Path
import mindspore as ms
import numpy as np
from safetensors.numpy import load_file
from mindone_opensora import load_model
from mindone_opensora.commands.convert import convert

ms.set_context(mode=ms.GRAPH_MODE)
output, config, case, *containers = map(Path, sys.argv[1:])
inputs = {name[3:]: ms.Tensor(array) for name, array in load_file(case).items() if name.startswith("in.")}
compiled = None
for container in containers:
    convert(str(container), output / f"{container.name}.folder", config=config)
    model = load_model(output / f"{container.name}.folder")
    compiled = model if compiled is None else compiled
    assert model.config == compiled.config
    for mine, theirs in zip(compiled.get_parameters(), model.get_parameters(), strict=True):
        mine.set_data(ms.Tensor(theirs.asnumpy()))
    np.save(output / f"{container.name}.npy", compiled(**inputs).asnumpy())
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, case = tmp_path_factory.mktemp("converted"), CASES["stdit3_forward"]
    # Shapes cannot tell this one setting; everything else must be recognised.
    (folder / "config.json").write_text(f'{{"input_sq_size": {case["config"]["input_sq_size"]}}}')
    arguments = [folder, folder / "config.json", case.path.with_suffix(".safetensors"), *CONTAINERS]
    result = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("container", CONTAINERS, ids=lambda path: path.name)
def test_container_reproduces_upstream(outputs, container):
    rounded = open_weights(container).read("t_block.1.weight").dtype == BFLOAT16
    case = CASES["stdit3_forward_bf16_weights" if rounded else "stdit3_forward"]
    assert_close(np.load(outputs / f"{container.name}.npy"), case.tensors["out.output"])
