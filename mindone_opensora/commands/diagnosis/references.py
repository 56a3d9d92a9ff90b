"""What `doctor` expects: the portable kernels' results in fp32, always computed on the CPU.

A card lacks some of those kernels and rounds others, and a faulty card would spoil its own reference.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.kernels import checks
from mindone_opensora.backend.kernels.checks import Results
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.diagnosis.parts import parts_of
from mindone_opensora.commands.diagnosis.processes import helper_process, take_request
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import Layer, flat_settings, resolve_training
from mindone_opensora.config.schema import RuntimeConfig, TrainConfig
from mindone_opensora.diffusion.loss import DenoisingLoss, loss_inputs
from mindone_opensora.layers.embeddings import frequencies
from mindone_opensora.layers.rotary import RotatePairs, RotationTables
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.sequence import HeadSplit
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import EVERYTHING, Kept
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.objective import Trained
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


class _Rotated(nn.Cell):
    """Rotary positions on [1, tokens, heads, size]. The first `still` tokens are text, which turns by 0."""

    def __init__(self, shape: tuple[int, ...], still: int, kernel_set: kernels.Kernels) -> None:
        super().__init__()
        _, tokens, heads, size = shape
        angles = np.outer(np.maximum(np.arange(tokens) - still, 0), frequencies(size)).repeat(2, 1)
        self.cos, self.sin = (Tensor(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin))
        self.tables = RotationTables(heads, size, kernel_set, HeadSplit(ALONE, kernel_set, heads, still))
        self.rotate = RotatePairs(kernel_set)

    def construct(self, x: Tensor) -> Tensor:
        return self.rotate(x, self.tables(self.cos, self.sin, 1))


def _rotary_case(shape: tuple[int, ...], still: int) -> checks.Case:
    return partial(_Rotated, shape, still), [shape]


CASES = checks.CASES | {
    "rotary positions": _rotary_case((1, 3120, 2, 128), 0),
    "rotary positions after text": _rotary_case((1, 2926, 3, 64), 226),
}


def one_update(kernel_set: kernels.Kernels, kept: Kept = EVERYTHING, dynamic: bool = False) -> Results:
    """Return the loss, and Adam's first moments, which after one update are the gradients in proportion."""
    config = resolve_training([Layer("doctor", _MODEL)])
    assert isinstance(config, DiffusionConfig)
    model = Denoising(config).model
    model.text.channels = 32
    model.fit_to_encoders()
    network = loading.build_network(model.architecture, kernel_set.within(kernels.Bounds(6, 40, 60)))
    new, rng = loading.random_weights(network, 0), np.random.default_rng(0)
    # A new model has layers of zeros, which would hide whatever comes before them.
    values = {
        name: new.read(name) + 0.02 * rng.standard_normal(shape, np.float32) for name, shape in new.shapes.items()
    }
    loss = DenoisingLoss(model.denoiser(network, (1, 1, 1), sampling=False))
    trained = Trained(loss, loss.inputs, network, Weights("doctor", new.shapes, values.__getitem__), {})
    step = TrainStep(trained, config.optimizer, config.parallel, ALONE, kept=kept, dynamic=dynamic)
    step.load({"weights": whole_reader(trained.start)})
    shapes = {f.name: [_AXES[axis] if isinstance(axis, str) else axis for axis in f.shape] for f in trained.inputs}
    batch = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    batch |= {"timestep": np.array([999.0, 321]), "mask": np.arange(12) < [[5], [12]], "dropped": np.array([0, 1])}
    batch |= {"x_mask": np.array([[0, 1, 1], [1, 1, 1]]), "fps": np.full(2, 24), "height": np.full(2, 480)}
    batch |= {"width": np.full(2, 854), "latents": batch["noisy"], "noise": batch["target"]}
    step.accumulate(loss_inputs(model.process, batch))
    losses = np.array(step.update(1e-4).losses)
    moments = {piece.name: read().copy() for piece, read in step.pieces("exp_avg")}
    return {"loss": losses, **{name: moment for name, moment in moments.items() if name.endswith("weight")}}


def _compute(name: str) -> Results:
    if name == TRAINING_STEP:
        return one_update(kernels.PORTABLE)
    return checks.run_kernel(CASES[name], kernels.PORTABLE)


@contextmanager
def _cpu_process(request: dict[str, Any]) -> Iterator[Callable[[], dict[str, Results]]]:
    """A process has one device, so start another, and yield what waits for its results."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MS_")}
    with helper_process(__name__, request, variables) as helper:

        def results() -> dict[str, Results]:
            if status := helper.process.wait():
                raise UserError(
                    f"The expected values could not be computed on the CPU (status {status}): "
                    f"{helper.last_output(1000)}",
                    "Check the free memory, and the free space in the temporary folder.",
                )
            return {path.stem: dict(np.load(path)) for path in helper.folder.glob("*.npz")}

        yield results


@cache
def _from_a_cpu_process() -> dict[str, Results]:
    with _cpu_process({}) as results:
        return results()


def expected(name: str) -> Results:
    """For one of the kernels' cases, or for the training step."""
    return _compute(name) if device.current() == "CPU" else _from_a_cpu_process()[name]


@contextmanager
def expecting(config: TrainConfig, part: str, precision: str) -> Iterator[Callable[[], dict[str, Results]]]:
    """Compute a part of a job on the CPU while the card does. The results are `exact`, and with `rounded` weights."""
    plain: dict[str, object] = {name: "fp32" for name in flat_settings(config) if name.endswith("dtype")}
    plain |= {"device_target": "CPU", "enable_flash_attention": None, "max_device_memory": None, "mode": 0}
    plain |= {"use_recompute": False, "dynamic_shapes": False, "zero_stage": 0, "offload_parameters": False}
    plain |= {"offload_activations": False}
    request = {"config": config.model_dump(mode="json"), "changes": plain, "part": part, "precision": precision}
    with _cpu_process(request) as results:
        yield results


def _serve(folder: Path) -> None:
    request = take_request(folder)
    if "part" in request:
        config = resolve_training([Layer("The config", request["config"]), Layer("doctor", request["changes"])])
        device.start(config.runtime)
        part = parts_of(config)[request["part"]]()
        np.savez(folder / "exact.npz", **part.run())
        np.savez(folder / "rounded.npz", **part.run_rounded(request["precision"]))
        return
    device.start(RuntimeConfig(device_target="CPU"))
    for case in (*CASES, TRAINING_STEP):
        np.savez(folder / f"{case}.npz", **_compute(case))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
