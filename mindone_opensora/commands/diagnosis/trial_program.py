"""The trial of the fast kernels, in its own process: a job's block with them, beside the same with the usual ones."""

import dataclasses
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from mindone_opensora.backend import card, device, fast_kernels, kernels
from mindone_opensora.backend.kernels.checks import Results
from mindone_opensora.backend.kernels.flash_attention import MAX_BATCH
from mindone_opensora.base.errors import UserError, is_out_of_memory
from mindone_opensora.base.files import write_json
from mindone_opensora.base.rng import generator
from mindone_opensora.commands.diagnosis import job, parts, verdicts
from mindone_opensora.commands.diagnosis.distances import compare_networks
from mindone_opensora.commands.diagnosis.processes import take_request
from mindone_opensora.commands.diagnosis.verdicts import Verdict
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig, LoraConfig
from mindone_opensora.config.load import Layer, resolve, resolve_training
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.cache import Cache
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel, Prompts
from mindone_opensora.modeling.request import SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.sampling.sampler import LatentSampler, noise_source
from mindone_opensora.sampling.settings import settings_of
from mindone_opensora.training.cached import assume_encoders
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.store import Weights

_FEW_FRAMES, _MOST_FRAMES, _SIDE_STEP, _LONGEST_SIDE = (5, 9), 256, 32, 4096
_NORM_GAIN = 2.0  # on queries and keys, it gives the scores a deviation of 4
_MATRIX_GAIN = 1.5  # with which the gates come near 1
_SHARE_OF_LIMITS = 0.5  # of those against the CPU, since here both sides have the same rounded weights

Run = Callable[[], Results]


def _tokens(model: DiffusionModel, shape: BatchShape) -> int:
    return model.activations(shape, 1, LoraConfig()).tokens


def _takes(model: DiffusionModel, shape: BatchShape) -> bool:
    try:
        model.check_settings(SampleSettings(*shape[1:]))
    except UserError:
        return False
    return True


def trial_shape(model: DiffusionModel, own: BatchShape) -> BatchShape:
    """Return a short clip whose frames have more tokens than MindSpore allows in a batch of attention.

    So attention within a frame is long, and that across frames has a large batch. A model that takes one size alone
    gets more frames of the job's `own` clip, or else that clip.
    """
    for frames, side in product(_FEW_FRAMES, range(_SIDE_STEP, _LONGEST_SIDE, _SIDE_STEP)):
        shape = BatchShape(1, frames, side, side + _SIDE_STEP)
        if _takes(model, shape) and _tokens(model, shape._replace(frames=1)) > MAX_BATCH:
            return shape
    longer = (own._replace(frames=frames) for frames in range(9, _MOST_FRAMES, 8))
    return next((shape for shape in longer if _takes(model, shape) and _tokens(model, shape) > 2 * MAX_BATCH), own)


def lively_weights(architecture: loading.Architecture) -> Weights:
    """Draw weights with which every branch counts, and attention picks a few keys.

    A new network's gates are near 0, and its attention gives the mean of all values. Both would hide a fault.
    """
    new = loading.new_weights(architecture, 0)

    def read(name: str) -> np.ndarray:
        if len(shape := new.shapes[name]) > 1:
            values = generator(0, "weights", zlib.crc32(name.encode())).standard_normal(shape, np.float32)
            return values * (_MATRIX_GAIN * math.prod(shape[1:]) ** -0.5)
        values = new.read(name)
        return _NORM_GAIN * values if (values == 1).all() else values

    return dataclasses.replace(new, read=read)


def training_runs(config: DiffusionConfig, resumed: Fields | None) -> tuple[int, list[Run]]:
    """Return the tokens, and the runs: with static shapes and with dynamic ones, since the table decides on that."""
    objective = Denoising(config, resumed)
    model = objective.model
    # Of the encoders it needs only the sizes, and the machine may lack their weights.
    model.text.channels = model.architecture.caption_channels
    if config.data.cache_folder:
        assume_encoders(model, Cache(config.data.cache_folder))
    model.fit_to_encoders()
    objective.forget_start_loras()
    model.architecture = job.shallow(model.architecture, 1)
    objective.start.weights = lively_weights(model.architecture)
    shape = trial_shape(model, job.largest_clip(config))

    def run(dynamic: bool) -> Results:
        block = parts.Block(config, objective, shape)
        block.dynamic = dynamic
        return block.run()

    return _tokens(model, shape), [partial(run, False), partial(run, True)]


def sampling_runs(config: SampleConfig, folder: Path) -> tuple[int, list[Run]]:
    opened, runtime = open_generator(config), config.runtime
    model, config = opened.model, opened.defaults.under(config)
    own = settings_of(config, model)
    model.architecture = job.shallow(model.architecture, 1)
    shape = trial_shape(model, BatchShape(1, *own.shape))
    settings = SampleSettings(*shape[1:], guidance=0.5)  # the mean of both halves, which magnifies no rounding
    (text,) = parts.made_up_texts(model)
    write_clip(image := folder / "image.png", parts.made_up_pixels(shape._replace(frames=1))[0], 1)
    files = {key: (image,) for condition in model.conditions for key in condition.required}
    batch = SampleBatch(settings, [SampleRequest("", ("",), files)], [noise_source(0, "")])

    def run() -> Results:
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention)
        bounds = model.bounds([shape._replace(samples=2)], 1)
        denoiser = loading.build_network(model.architecture, kernel_set.within(bounds))
        parts.load_without_zeros(denoiser, lively_weights(model.architecture))
        sampler = LatentSampler(model, denoiser, bool(runtime.dynamic_shapes))
        problem = sampler.problem(batch, Prompts([text], text[::-1]))
        return {"prediction": problem.predict(problem.latents, np.full(1, 500.0), problem.edit_ratios)}

    return _tokens(model, shape), [run]


def _short(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def compare(runs: Sequence[Run], precision: str, tokens: int, folder: Path) -> Verdict:
    """Only what goes wrong after the usual kernels have done their part is the fault of the fast ones."""
    with fast_kernels.using(False):
        expected = runs[0]()
    if not all(np.isfinite(values).all() for values in expected.values()):
        return verdicts.undecided("the usual kernels gave values that are not finite")
    (folder / verdicts.BEGAN_FAST_KERNELS).touch()
    found = []
    for run in runs:
        try:
            with fast_kernels.using(True):
                found += compare_networks(run(), expected, {}, lambda _: precision)
        except (RuntimeError, ValueError, TypeError) as error:  # in which MindSpore reports a kernel's refusal
            return (verdicts.undecided if is_out_of_memory(error) else verdicts.failed)(_short(error))
    found = [each._replace(tolerance=_SHARE_OF_LIMITS * each.tolerance) for each in found]
    worst = max(found, key=lambda each: each.gap / each.tolerance)
    gap = f"on {tokens:,} tokens the {worst.name} was off by {worst.gap:.1%}, where {worst.tolerance:.1%} is allowed"
    return Verdict(True, f"they passed their trial ({gap})") if worst.passed else verdicts.failed(gap)


def _try(request: Fields, folder: Path) -> Verdict:
    layers = [Layer("The config", request.get("train") or request["sample"])]
    config = resolve_training(layers) if "train" in request else resolve(SampleConfig, layers)
    assert isinstance(config, DiffusionConfig | SampleConfig)
    # Beside a job that holds the card already, it takes what is left.
    device.start(config.runtime.model_copy(update={"max_device_memory": None} if request["is_shared"] else {}))
    card.open_card()
    if isinstance(config, DiffusionConfig):
        tokens, runs = training_runs(config, request["resumed"])
    else:
        tokens, runs = sampling_runs(config, folder)
    return compare(runs, kernels.resolve_precision(config.runtime.dtype), tokens, folder)


def _serve(folder: Path) -> None:
    try:
        verdict = _try(take_request(folder), folder)
    except Exception as error:
        verdict = verdicts.undecided(_short(error))
    write_json(folder / verdicts.VERDICT, verdict._asdict())


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
