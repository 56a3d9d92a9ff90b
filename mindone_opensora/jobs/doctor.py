"""`doctor`: checks the installation, and on a card the fused kernels against the portable ones."""

import platform
from collections.abc import Callable, Iterator
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindone_opensora import __version__
from mindone_opensora.backend import device, kernel_checks, kernels, versions
from mindone_opensora.backend.graph import to_array
from mindone_opensora.backend.kernel_checks import Comparison
from mindone_opensora.config.doctor import DoctorConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.diffusion.rflow import FlowLoss
from mindone_opensora.models.stdit3 import STDiT3Config
from mindone_opensora.parallel import collectives
from mindone_opensora.parallel.topology import ALONE, Group, join
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.protocol import Objective
from mindone_opensora.training.step import TrainStep, whole_reader
from mindone_opensora.weights.store import Weights

_MODEL = STDiT3Config(hidden_size=144, depth=1, num_heads=2, caption_channels=32, model_max_length=12)  # heads of 72
_AXES = {"B": 2, "T": 3, "H": 7, "W": 10, "L": 12}


def _one_update(kernel_set: kernels.Kernels, as_in_training: bool) -> dict[str, np.ndarray]:
    """The loss, and Adam's first moments, which after one update are the gradients in proportion."""
    network = loading.build_network(_MODEL, kernel_set.within(kernels.Bounds(6, 40, 60)))
    new, rng = loading.random_weights(network, 0), np.random.default_rng(0)
    # A new model has layers of zeros, which would hide whatever comes before them.
    values = {
        name: new.read(name) + 0.02 * rng.standard_normal(shape, np.float32) for name, shape in new.shapes.items()
    }
    loss = FlowLoss(network)
    objective = Objective(loss, loss.fields(), network, Weights("doctor", new.shapes, values.__getitem__), {})
    config = TrainConfig.model_validate(
        {"run": {"use_recompute": as_in_training}, "optimizer": {"init_loss_scale": 64}}
    )
    step = TrainStep(objective, config, ALONE, dynamic=as_in_training)
    step.load({"weights": whole_reader(objective.start)})
    shapes = {f.name: [_AXES[axis] if isinstance(axis, str) else axis for axis in f.shape] for f in objective.inputs}
    batch = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    batch |= {"timestep": np.array([999.0, 321]), "mask": np.arange(12) < [[5], [12]], "dropped": np.array([0, 1])}
    batch |= {"x_mask": np.array([[0, 1, 1], [1, 1, 1]]), "fps": np.full(2, 24), "height": np.full(2, 480)}
    step.accumulate(batch | {"width": np.full(2, 854)})
    losses = np.array(step.update(1e-4).losses)
    moments = {piece.name: read().copy() for piece, read in step.pieces("exp_avg")}
    return {"loss": losses, **{name: moment for name, moment in moments.items() if name.endswith("weight")}}


def compare_training_step(tested: kernels.Kernels) -> Comparison:
    """With dynamic shapes and recomputation, against the portable kernels with neither."""
    actual, expected = _one_update(tested, True), _one_update(kernels.PORTABLE, False)
    gap = np.max([kernel_checks.relative_gap(actual[name], values) for name, values in expected.items()])
    return Comparison("training step", float(gap), 2 * kernel_checks.TOLERANCES[tested.precision])


def compare_collectives(group: Group) -> Comparison:
    everyone = np.arange(group.size**3, dtype=np.float32).reshape((group.size,) * 3) + 1
    own, rank = Tensor(everyone[group.rank]), slice(group.rank, group.rank + 1)
    pairs = (
        (collectives.all_reduce(group), everyone.sum(0)),
        (collectives.all_gather(group), np.concatenate(everyone)),
        (collectives.reduce_scatter(group), everyone.sum(0)[rank]),
        (collectives.all_to_all(group, 0, 1), np.concatenate(everyone[:, rank], 1)),
    )
    gap = np.max([kernel_checks.relative_gap(to_array(cell(own)), expected) for cell, expected in pairs])
    return Comparison(f"collectives among {group.size} ranks", float(gap), 1e-6)


def checks(tested: kernels.Kernels, world: Group) -> Iterator[tuple[str, Callable[[], Comparison]]]:
    if world.size > 1:
        yield "collectives", partial(compare_collectives, world)
    if tested != kernels.PORTABLE:
        for name in kernel_checks.CASES:
            yield name, partial(kernel_checks.compare_kernel, name, tested, kernels.PORTABLE)
    yield "training step", partial(compare_training_step, tested)


def cann_verdict() -> tuple[bool, str]:
    found, supported = versions.cann_version(), versions.supported_cann_versions()
    if found is None:
        return False, "CANN was not found. Source its set_env.sh, which sets ASCEND_HOME_PATH."
    suits = ".".join(found.split(".")[:2]) in supported
    return suits, f"CANN {found}; MindSpore {ms.__version__} is built for {', '.join(supported)}"


def doctor(config: DoctorConfig) -> bool:
    """Print a line for each check, and return whether all passed."""
    verdicts = []

    def say(passed: bool, text: str) -> None:
        verdicts.append(passed)
        print(f"{'ok  ' if passed else 'FAIL'}  {text}", flush=True)

    runtime = config.runtime
    print(f"mindone-opensora {__version__}, MindSpore {ms.__version__}, Python {platform.python_version()}")
    if "Ascend" in (runtime.device_target, device.detect()) and runtime.device_target != "CPU":
        say(*cann_verdict())
    device.start(runtime)
    world = join(config.parallel).world
    tested = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention)
    if tested == kernels.PORTABLE:
        print("No card is in use, so the fused kernels are not checked.")
    if world.size == 1:
        print("No launcher is in use, so the collectives are not checked.")
    for name, check in checks(tested, world):
        try:
            result = check()
        except (RuntimeError, TypeError, ValueError) as error:  # one broken kernel must not hide the others
            say(False, f"{name}: {' '.join(str(error).split())[:400]}")
        else:
            say(result.passed, f"{result.name}: differs by {result.gap:.1e}, and {result.tolerance:.0e} is allowed")
    return all(verdicts)
