"""What `doctor` expects: the portable kernels' results in fp32, always computed on the CPU.

A card lacks some of those kernels and rounds others, and a faulty card would spoil its own reference.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device, kernel_checks, kernels
from mindone_opensora.backend.kernel_checks import Results
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.recipes import open_diffusion_recipe
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import Layer, resolve, train_schema
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import EVERYTHING, Kept
from mindone_opensora.training.recipe import Objective
from mindone_opensora.training.step import TrainStep, whole_reader
from mindone_opensora.weights.store import Weights

TRAINING_STEP = "training step"
# Of the default family, with heads of 72 channels.
_MODEL: dict[str, int | str] = {
    "hidden_size": 144,
    "depth": 1,
    "num_heads": 2,
    "model_max_length": 12,
    "init_loss_scale": 64,
}
_MODEL |= {"vae_checkpoint": "random:tiny", "t5_model_name_or_path": "random:tiny"}  # only their sizes are read
_AXES = {"B": 2, "T": 3, "H": 7, "W": 10, "L": 12}


def one_update(kernel_set: kernels.Kernels, kept: Kept = EVERYTHING, dynamic: bool = False) -> Results:
    """Return the loss, and Adam's first moments, which after one update are the gradients in proportion."""
    config = resolve(train_schema([]), [Layer("doctor", _MODEL)])
    assert isinstance(config, DiffusionConfig)
    model = open_diffusion_recipe(config).model
    model.text.channels = 32
    model.fit_to_encoders()
    network = loading.build_network(model.architecture, kernel_set.within(kernels.Bounds(6, 40, 60)))
    new, rng = loading.random_weights(network, 0), np.random.default_rng(0)
    # A new model has layers of zeros, which would hide whatever comes before them.
    values = {
        name: new.read(name) + 0.02 * rng.standard_normal(shape, np.float32) for name, shape in new.shapes.items()
    }
    loss = model.loss(network, [])
    objective = Objective(loss, loss.inputs, network, Weights("doctor", new.shapes, values.__getitem__), {})
    step = TrainStep(objective, config.optimizer, config.parallel, ALONE, kept=kept, dynamic=dynamic)
    step.load({"weights": whole_reader(objective.start)})
    shapes = {f.name: [_AXES[axis] if isinstance(axis, str) else axis for axis in f.shape] for f in objective.inputs}
    batch = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    batch |= {"timestep": np.array([999.0, 321]), "mask": np.arange(12) < [[5], [12]], "dropped": np.array([0, 1])}
    batch |= {"x_mask": np.array([[0, 1, 1], [1, 1, 1]]), "fps": np.full(2, 24), "height": np.full(2, 480)}
    step.accumulate(batch | {"width": np.full(2, 854)})
    losses = np.array(step.update(1e-4).losses)
    moments = {piece.name: read().copy() for piece, read in step.pieces("exp_avg")}
    return {"loss": losses, **{name: moment for name, moment in moments.items() if name.endswith("weight")}}


def _compute(name: str) -> Results:
    if name == TRAINING_STEP:
        return one_update(kernels.PORTABLE)
    return kernel_checks.run_kernel(name, kernels.PORTABLE)


@cache
def _from_a_cpu_process() -> dict[str, Results]:
    """A process has one device. This one is no rank, so it inherits none of a launcher's variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MS_", "OMPI_", "RANK_"))}
    with tempfile.TemporaryDirectory(prefix="doctor-") as folder:
        root = Path(__file__).parents[2]  # Python imports from here: this very package, and none of the user's files
        command = [sys.executable, "-m", __name__, folder]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise UserError(
                f"The expected values could not be computed on the CPU: {done.stderr.strip()[-1000:]}",
                "Check the free space in the temporary folder, and run `doctor --device_target CPU`.",
            )
        return {path.stem: dict(np.load(path)) for path in Path(folder).iterdir()}


def expected(name: str) -> Results:
    """For one of the kernels' cases, or for the training step."""
    return _compute(name) if device.current() == "CPU" else _from_a_cpu_process()[name]


if __name__ == "__main__":
    device.start(RuntimeConfig(device_target="CPU"))
    for case in (*kernel_checks.CASES, TRAINING_STEP):
        np.savez(Path(sys.argv[1], f"{case}.npz"), **_compute(case))
