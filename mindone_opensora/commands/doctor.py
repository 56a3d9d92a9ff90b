"""`doctor`: checks the installation, and on a card the fused kernels against the portable ones."""

import platform
from collections.abc import Callable, Iterator
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindone_opensora import __version__
from mindone_opensora.backend import card, device, kernel_checks, kernels, versions
from mindone_opensora.backend.graph import to_array
from mindone_opensora.backend.kernel_checks import Comparison
from mindone_opensora.commands.doctor_references import TRAINING_STEP, expected, one_update
from mindone_opensora.config.doctor import DoctorConfig
from mindone_opensora.parallel import collectives
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.planning.setup import Kept

_STATIC_STEP = f"{TRAINING_STEP} with static shapes"


def compare_kernel(name: str, tested: kernels.Kernels) -> Comparison:
    return kernel_checks.compare_kernel(name, tested, expected(name))


def compare_training_step(tested: kernels.Kernels, dynamic: bool = True) -> Comparison:
    """With recomputation, against the portable kernels without it. A card fuses other kernels if shapes are static."""
    keeps = float(tested.fused_attention)
    found = one_update(tested, Kept(attention=keeps, feed_forward=keeps / 2), dynamic)
    gap = kernel_checks.largest_gap(found, expected(TRAINING_STEP))
    return Comparison(TRAINING_STEP if dynamic else _STATIC_STEP, gap, 2 * kernel_checks.TOLERANCES[tested.precision])


def compare_collectives(group: Group) -> Comparison:
    everyone = np.arange(group.size**3, dtype=np.float32).reshape((group.size,) * 3) + 1
    own, rank = Tensor(everyone[group.rank]), slice(group.rank, group.rank + 1)
    pairs = (
        (collectives.all_reduce(group), everyone.sum(0)),
        (collectives.all_gather(group), np.concatenate(everyone)),
        (collectives.reduce_scatter(group), everyone.sum(0)[rank]),
        (collectives.all_to_all(group, 0, 1), np.concatenate(everyone[:, rank], 1)),
    )
    gap = np.max([kernel_checks.relative_gap(to_array(cell(own)), right) for cell, right in pairs])
    return Comparison(f"collectives among {group.size} ranks", float(gap), 1e-6)


def checks(tested: kernels.Kernels, world: Group) -> Iterator[tuple[str, Callable[[], Comparison]]]:
    if world.size > 1:
        yield "collectives", partial(compare_collectives, world)
    if tested != kernels.PORTABLE:
        for name in kernel_checks.CASES:
            yield name, partial(compare_kernel, name, tested)
        yield _STATIC_STEP, partial(compare_training_step, tested, dynamic=False)
    yield TRAINING_STEP, partial(compare_training_step, tested)


def cann_verdict() -> tuple[bool, str]:
    found, supported = versions.cann_version(), versions.supported_cann_versions()
    if found is None:
        return False, "CANN was not found. Source its set_env.sh, which sets ASCEND_HOME_PATH."
    suits = ".".join(found.split(".")[:2]) in supported
    return suits, f"CANN {found}; MindSpore {ms.__version__} is built for {', '.join(supported)}"


def card_verdict() -> tuple[bool, str]:
    """A small card passes, since it only needs other settings."""
    gib = card.memory_gib()
    text = f"{card.chip()}{' (virtual card)' * bool(device.label())} with {gib:.1f} GiB"
    if not card.is_910b_or_later():
        return False, f"{text}; bf16 and fused attention need a 910B or later"
    if gib <= card.SHIPPED_CAP_GIB:
        text += f"; the full-size configs' cap of {card.SHIPPED_CAP_GIB}GB needs a 64 GB card. {card.settings_for(gib)}"
    return True, text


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
    if device.current() == "Ascend":
        say(*card_verdict())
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
