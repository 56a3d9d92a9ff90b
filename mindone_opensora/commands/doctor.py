"""`doctor`: checks the installation, and compares the card's kernels, or a job's networks, with the CPU."""

import math
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from mindone_opensora import __version__
from mindone_opensora.backend import card, device, fast_kernels, kernels, transfers
from mindone_opensora.backend.graph import to_array
from mindone_opensora.backend.kernels import checks as kernel_checks
from mindone_opensora.backend.kernels.checks import Comparison
from mindone_opensora.base.errors import UserError, listing, logging_only_errors
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.diagnosis.distances import compare_networks
from mindone_opensora.commands.diagnosis.job import with_stand_ins, without_downloads
from mindone_opensora.commands.diagnosis.parts import Part, parts_of
from mindone_opensora.commands.diagnosis.references import CASES, TRAINING_STEP, expected, expecting, one_update
from mindone_opensora.commands.diagnosis.report import Report, places_in
from mindone_opensora.commands.diagnosis.verdicts import Verdict
from mindone_opensora.config.load import flat_settings
from mindone_opensora.config.schema import ParallelConfig, TrainConfig
from mindone_opensora.config.tools import DoctorConfig
from mindone_opensora.parallel import collectives
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.planning.setup import Kept

_STATIC_STEP = f"{TRAINING_STEP} with static shapes"
_COMPILER, _TRANSFERS = "operator compiler", "copies beside the card's work"


def compare_kernel(name: str, tested: kernels.Kernels) -> Comparison:
    gap = kernel_checks.largest_gap(kernel_checks.run_kernel(CASES[name], tested), expected(name))
    return Comparison(name, gap, kernel_checks.TOLERANCES[tested.precision])


def compare_compiled_operators() -> Comparison:
    return Comparison(f"{_COMPILER} (AdamW and Split)", kernel_checks.compiled_operators_gap(), 1e-4)


def compiler_advice(error: Exception) -> str:
    """Name the packages that CANN's compiler lacks: those that it is known to need, and any that its error names."""
    named = re.findall(r"No module named '(\w+)", str(error))
    if set(named) & card.CANN_MODULES:
        return "CANN's own Python packages were not found. Source its set_env.sh, and keep its PYTHONPATH."
    lacking = " ".join(card.packages_to_install(named))
    return lacking and f"CANN's operator compiler needs Python packages that are missing. Run `pip install {lacking}`."


def compare_training_step(tested: kernels.Kernels, dynamic: bool = True) -> Comparison:
    """With recomputation, against the portable kernels without it. A card fuses other kernels if shapes are static."""
    keeps = 1.0 if tested.fused_attention else 0.0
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


def checks(tested: kernels.Kernels | None, world: Group) -> Iterator[tuple[str, Callable[[], Comparison]]]:
    if world.size > 1:
        yield "collectives", partial(compare_collectives, world)
    if tested is None:
        return
    if tested != kernels.PORTABLE:
        for name in CASES:
            yield name, partial(compare_kernel, name, tested)
        yield _STATIC_STEP, partial(compare_training_step, tested, dynamic=False)
    yield TRAINING_STEP, partial(compare_training_step, tested)


def cann_verdict() -> tuple[bool, str]:
    found, supported = card.cann_version(), card.supported_cann_versions()
    matching = card.matching_cann_version()
    built = f"MindSpore {ms.__version__} is built against CANN {matching}"
    if found is None:
        return False, f"CANN was not found. Source its set_env.sh, which sets ASCEND_HOME_PATH. {built}."
    release = ".".join(found.split(".")[:2])
    if release == matching:
        return True, f"CANN {found}; {built}"
    if release in supported:
        return True, f"CANN {found}; {built}, and accepts this one. If a check fails, install {matching} first"
    return False, f"CANN {found}; {built}, and accepts only {', '.join(supported)}. Install {matching}"


def card_verdict() -> tuple[bool, str]:
    """A small card passes, since it only needs other settings."""
    gib = card.memory_gib()
    text = f"{card.chip()}{' (virtual card)' if device.label() else ''} with {gib:.1f} GiB"
    if not card.is_910b_or_later():
        return False, f"{text}; bf16 and fused attention need a 910B or later"
    if gib <= card.USUAL_GIB:
        text += f"; the full-size configs are made for cards of 64 GB. {card.settings_for(gib)}"
    return True, text


def _figures(result: Comparison) -> dict[str, Any]:
    """JSON has no NaN."""
    return {"of": result.name, "gap": result.gap if math.isfinite(result.gap) else None, "allowed": result.tolerance}


def _add(report: Report, result: Comparison) -> None:
    text = f"{result.name}: differs by {result.gap:.1e}, and {result.tolerance:.0e} is allowed"
    report.add(result.passed, text, gaps=[_figures(result)])


def _check_part(report: Report, config: TrainConfig, name: str, part: Part) -> None:
    title = f"{name}, {part.summary()}"
    if device.current() == "CPU":
        broken = [each for each, values in part.run().items() if not np.isfinite(values).all()]
        outcome = f"not finite: {listing(broken, 3)}" if broken else "its results are finite"
        report.add(not broken, f"{title}: {outcome}", part.sources)
        return
    with expecting(config, name, part.precision) as references:
        actual, on_the_cpu = part.run(), references()
    worst = compare_networks(actual, on_the_cpu["exact"], on_the_cpu["rounded"], part.precision_of)
    gaps = "; ".join(f"{each.name} off by {each.gap:.2%}, where {each.tolerance:.0%} is allowed" for each in worst)
    report.add(all(each.passed for each in worst), f"{title}: {gaps}", part.sources, gaps=list(map(_figures, worst)))


def _check_job(report: Report, config: TrainConfig) -> None:
    # The loaders' messages would blame the config for a stand-in. Each check names its weights itself.
    with without_downloads(), logging_only_errors("mindone_opensora.modeling"), report.checking("weights"):
        config, absent = with_stand_ins(config)
        if absent:
            report.note(
                f"The weights for {', '.join(absent)} have not been downloaded, so random ones of the released sizes "
                "stand in. `download` with this config fetches them."
            )
        for name, open_part in parts_of(config).items():
            with report.checking(name):
                _check_part(report, config, name, open_part())


def _gather(report: Report, world: Group) -> None:
    """Let rank 0 answer for all. If another rank failed by itself, the launcher would end rank 0 before its report."""
    with report.checking("gathering the ranks' checks"):
        of_ranks = Exchange(world).gather(report.record["checks"])
        report.record["checks"] = [check for own in of_ranks for check in own]
        report.is_handed_over = world.rank > 0


def _try_fast_kernels(report: Report, config: TrainConfig) -> Verdict | None:
    """As the job would, so that its networks are checked with the kernels that it will use."""
    if device.current() == "CPU":
        return None
    report.begin("trying the fast kernels")
    with without_downloads():
        with suppress(UserError):  # which the check of the weights reports
            config = with_stand_ins(config)[0]
        return kernel_trial.for_training(config)


def _start(report: Report, config: DoctorConfig | TrainConfig) -> Group:
    runtime = config.runtime
    if "Ascend" in (runtime.device_target, device.detect()) and runtime.device_target != "CPU":
        report.record["versions"] |= {"cann": card.cann_version(), "driver": card.driver_version()}
        with report.checking("CANN"):
            report.add(*cann_verdict())
    report.begin("opening the device")
    device.start(runtime)
    verdict = _try_fast_kernels(report, config) if isinstance(config, TrainConfig) else None
    report.begin("opening the device")
    world = join(ParallelConfig(use_parallel=config.parallel.use_parallel)).world
    kernel_trial.agree(verdict, world)
    report.record |= {"rank": world.rank, "ranks": world.size, "device": device.current(), **device.label()}
    if device.current() == "Ascend":
        if verdict is None:  # without a job they get no trial, and the checks of the single kernels test them
            fast_kernels.use(runtime.fast_kernels)
        report.record["fast_kernels"] = fast_kernels.in_use()
        with report.checking("card"):
            report.add(*card_verdict())
        with report.checking(_COMPILER, compiler_advice):
            _add(report, compare_compiled_operators())
        if transfers.are_possible():
            with report.checking(_TRANSFERS):
                _add(report, Comparison(_TRANSFERS, kernel_checks.transfers_gap(), 0))
    return world


def doctor(config: DoctorConfig | TrainConfig, report: Report) -> None:
    """With a training config, check that job's networks in place of the single kernels."""
    runtime, job = config.runtime, config if isinstance(config, TrainConfig) else None
    report.record["settings"] = runtime.model_dump() | {"family": job.family if job else None}
    report.places += places_in(flat_settings(job)) if job else []
    print(f"mindone-opensora {__version__}, MindSpore {ms.__version__}, Python {platform.python_version()}")
    world = _start(report, config)
    report.begin("choosing the kernels")
    tested = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention)
    if job and device.current() == "CPU":
        report.note("No card is in use, so the job's networks are run and compared with nothing.")
    elif not job and tested == kernels.PORTABLE:
        report.note("No card is in use, so the fused kernels are not checked.")
    if world.size == 1:
        report.note("No launcher is in use, so the collectives are not checked.")
    for name, check in checks(None if job else tested, world):
        with report.checking(name):
            _add(report, check())
    if job and world.rank == 0:  # each rank's reference would take as much of the host again
        _check_job(report, job)
    if world.size > 1:
        _gather(report, world)
