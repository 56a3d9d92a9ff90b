"""`evaluate` with int8 or sparsity: a model's videos with those shortcuts, beside its exact ones."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.backend import card, device
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.side_by_side import ColumnSampler
from mindone_opensora.config.tools import EvaluateConfig, EvaluationConfig
from mindone_opensora.media import scores
from mindone_opensora.reports.evaluation import claim_folder
from mindone_opensora.reports.shortcuts import Likeness, Way, write_shortcuts
from mindone_opensora.weights.formats import Fields

log = logging.getLogger(__name__)

_OF_RUNS = ("max_checkpoints", "val_csv_path", "val_video_folder", "val_batches", "num_eval_timesteps")


def _ways(settings: EvaluationConfig) -> dict[str, Fields]:
    """By the names of their folders. Those with one network follow each other."""
    sparse = settings.model_dump(include={"sparsity", "dense_share"})
    ways: dict[str, Fields] = {"exact": {}} | ({"sparse": sparse} if settings.sparsity else {})
    if settings.int8:
        ways |= {"int8": {"int8": True}} | ({"int8-sparse": sparse | {"int8": True}} if settings.sparsity else {})
    return ways


def _shared_options(config: EvaluateConfig) -> Fields:
    settings = config.evaluation
    if given := [name for name in _OF_RUNS if name in settings.model_fields_set]:
        raise UserError(f"{given[0]} is set, and with int8 or sparsity only samples are compared.", "Leave it out.")
    if not (settings.captions or settings.prompt_path):
        raise UserError("There is no prompt on which to compare.", 'Pass --captions "..." or --prompt_path FILE.')
    names = {"captions", "reference_path", "prompt_path", "sampling_steps", "guidance_scale", "fast", "num_samples"}
    given_options = settings.model_dump(include=names | {"seed", "use_ema"}, exclude_unset=True, exclude_none=True)
    own = [] if settings.preview_size else ["image_size", "num_frames", "resolution", "aspect_ratio"]
    own += [name for name in ("fps", "seed", "sampling_steps", "guidance_scale") if name not in given_options]
    return given_options | config.runtime.model_dump() | ({"row_settings": own} if settings.prompt_path else {})


def evaluate_shortcuts(paths: Sequence[Path], config: EvaluateConfig) -> list[Way]:
    settings, ways = config.evaluation, _ways(config.evaluation)
    if len(paths) > 1:
        raise UserError("int8 and sparsity are tried on one model at a time.", "Name one run, folder or hub name.")
    frames, *sides = settings.preview_size or (0,)
    size = {"num_frames": frames, "image_size": sides} if frames else {}
    folder = Path(settings.output_path or "shortcuts")
    sampler = ColumnSampler(_shared_options(config), size, folder)
    claim_folder(folder)
    device.start(config.runtime)
    verdict = kernel_trial.for_sampling(sampler.config(paths[0], {}))
    card.open_card()
    kernel_trial.agree(verdict)
    sampler.job(paths[0], ways.get("sparse", {}))  # a model that has no sparse attention says so now
    made: list[Way] = []
    with interruptible(), tempfile.TemporaryDirectory() as exact:  # without the loss of a video file
        for name, options in ways.items():
            log.info("Sampling: %s", name)
            if name == "int8":
                sampler.release()
            videos = {}
            for video in sampler.videos(paths[0], options, name):
                reference, likeness = Path(exact, f"{video.number}.npy"), None
                if options:
                    likeness = scores.psnr(video.pixels, np.load(reference))
                else:
                    np.save(reference, video.pixels)
                videos[video.number] = Likeness(video.prompt, video.file, likeness, scores.motion(video.pixels))
            made.append(Way(name, options, [videos[number] for number in sorted(videos)]))
        sampler.release()
    write_shortcuts(folder, made, device.label())
    return made
