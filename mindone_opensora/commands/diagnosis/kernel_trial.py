"""Decides whether a job uses the fast kernels. A process of its own tries them on the job's block.

A job asks for the verdict before it joins its ranks, since joining takes the card's memory. Then all ranks agree.
"""

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import mindspore as ms

from mindone_opensora.backend import card, device, fast_kernels, kernels
from mindone_opensora.base.errors import UserError, logging_only_errors
from mindone_opensora.base.files import value_digest
from mindone_opensora.commands.diagnosis import job, verdicts
from mindone_opensora.commands.diagnosis.verdicts import Verdict
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import changed
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import RunConfig, RuntimeConfig, TrainConfig
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.sampling.experts import open_experts
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.weights import run
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.identify import format_of

log = logging.getLogger(__name__)

PROGRAM = f"{__package__}.trial_program"
_reached: dict[str, Verdict] = {}  # by this process, which repeats no trial


def _resumed(settings: RunConfig) -> run.Checkpoint | None:
    """Return a checkpoint of the run that the job will resume. All of them describe the same network."""
    if settings.resume:
        source = Path(str(settings.output_path) if settings.resume == "auto" else settings.resume)
        for path in [source, *reversed(run.list_checkpoints(source))]:
            with suppress(UserError):
                return run.Checkpoint(path)
    return None


def _facts(runtime: RuntimeConfig, architecture: loading.Architecture, use: Fields) -> Fields:
    """Return all that a verdict depends on."""
    return {
        "mindspore": ms.__version__,
        "cann": [card.cann_version(), os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))],
        "driver": card.driver_version(),
        "card": {"chip": card.chip(), "number": card.number_on_the_host(), **device.label()},
        "code": card.source_digest(),
        "compiler": {name: value for name, value in os.environ.items() if name.startswith("MS_DEV_")},
        "runtime": runtime.model_dump(include={"mode", "jit_level", "enable_flash_attention", "deterministic"}),
        "dtype": kernels.resolve_precision(runtime.dtype),
        "block": loading.describe_architecture(job.shallow(architecture, 1)),
        "use": use,
    }


def _tried(facts: Fields, request: Fields) -> Verdict:
    if kept := verdicts.kept(facts):
        return kept
    if (key := value_digest(facts)) not in _reached:
        log.info("Trying the fast kernels on this card, once for this model and these versions...")
        _reached[key] = verdicts.run_trial(PROGRAM, request | {"is_shared": device.card_is_open()}, card.number())
        verdicts.keep(facts, _reached[key])
    return _reached[key]


def _has_a_card() -> bool:
    return device.current() == "Ascend" and os.environ.get("MS_ROLE") != "MS_SCHED"  # a scheduler computes nothing


def _verdict(
    runtime: RuntimeConfig, architecture: Callable[[], loading.Architecture], use: Fields, request: Fields
) -> Verdict:
    if not runtime.fast_kernels:
        return verdicts.not_tried("fast_kernels is False")
    if kernels.resolve_precision(runtime.dtype) == "fp32" or not card.is_910b_or_later():
        return verdicts.not_tried("the fast ones need bf16 or fp16, and a 910B or later")
    try:
        with logging_only_errors():  # the job opens the same weights again, and gives their warnings then
            opened = architecture()
    except UserError as error:  # the job meets it too, where its ranks can tell each other
        return verdicts.undecided(error.message)
    with fast_kernels.using(False):
        return _tried(_facts(runtime, opened, use), request)


def for_training(config: TrainConfig, found: run.Checkpoint | None = None) -> Verdict | None:
    """Call it once the device is chosen. None where there is nothing to decide, as on the CPU."""
    if not _has_a_card():
        return None
    if not isinstance(config, DiffusionConfig):
        return verdicts.not_tried("the fast ones are for denoisers")
    found = found or _resumed(config.run)
    resumed = found.resumed_config if found else None
    use = {
        "lora": config.adapters().model_dump(mode="json", include={"lora_rank", "lora_targets"}),
        "recomputes": bool(config.run.use_recompute),
        **({"continues": config.model.initial_lora_path} if config.model.initial_lora_path else {}),
    }
    exact = changed(config, "The trial", {"int8": False})  # whose rounding would hide the difference
    request = {"train": exact.model_dump(mode="json"), "resumed": resumed}
    return _verdict(config.runtime, lambda: Denoising(config, resumed).model.architecture, use, request)


def for_sampling(config: SampleConfig) -> Verdict | None:
    if not _has_a_card():
        return None

    def architecture() -> loading.Architecture:
        weights = open_experts(config.sampling).bases[0]
        return loading.architecture_of(weights, loading.network_class(format_of(weights).name).config_class)

    request = {"sample": config.model_dump(mode="json", exclude_unset=True, include=set(SampleConfig.model_fields))}
    return _verdict(config.runtime, architecture, {"dynamic": bool(config.runtime.dynamic_shapes)}, request)


def strictest(of_each: Sequence[Verdict | None]) -> Verdict | None:
    return next((verdict for verdict in of_each if verdict and not verdict.passed), of_each[0])


def agree(own: Verdict | None, world: Group = ALONE) -> None:
    """Switch the fast kernels on if they passed on every rank, and say which kernels run."""
    if own is None:
        return
    of_ranks = [Verdict(*json.loads(text)) for text in Exchange(world).texts(json.dumps(own))]
    verdict = strictest(of_ranks)
    assert verdict is not None
    where = f"on rank {of_ranks.index(verdict)} " if len({each.passed for each in of_ranks}) > 1 else ""
    level = logging.WARNING if verdict.is_unexpected and world.rank == 0 else logging.INFO
    log.log(level, "Using the %s kernels: %s%s.", "fast" if verdict.passed else "usual", where, verdict.reason)
    fast_kernels.use(verdict.passed)
