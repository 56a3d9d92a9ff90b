"""`evaluate` for distilled runs: each student beside its teacher, on the same prompts and noise."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mindone_opensora.backend import card, device
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.errors import UserError, logging_only_errors
from mindone_opensora.base.files import value_digest
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.evaluated_weights import Subject
from mindone_opensora.commands.side_by_side import ColumnSampler
from mindone_opensora.config.tools import EvaluateConfig, EvaluationConfig
from mindone_opensora.media import scores
from mindone_opensora.reports.students import Column, OfPrompt, write_comparison
from mindone_opensora.training.prompt_sets import HELD_OUT_FILE, open_prompt_set
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora.kept import BASE_LORAS
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)

_OF_THE_LOSS = ("val_csv_path", "val_video_folder", "val_batches", "num_eval_timesteps")


def _prompts(first: Subject, home: Path, settings: EvaluationConfig) -> Fields:
    preview = first.config.preview
    if settings.captions:
        return {"captions": settings.captions, "reference_path": settings.reference_path}
    held_out = (home / HELD_OUT_FILE).is_file() and str(home / HELD_OUT_FILE)
    if path := settings.prompt_path or held_out or preview.preview_prompt_path:
        # A row's steps and guidance could suit only one of the two.
        own = [] if settings.preview_size else ["image_size", "num_frames", "resolution", "aspect_ratio"]
        return {"prompt_path": path, "row_settings": [*own, "fps", *{"seed"} - settings.model_fields_set]}
    if preview.preview_prompts:
        return {"captions": preview.preview_prompts, "reference_path": preview.preview_images}
    raise UserError(
        f"{first.name} had too few prompts to hold any out, and no previews.",
        "Give some that it never saw, in --captions or --prompt_path.",
    )


def _shared_options(first: Subject, home: Path, config: EvaluateConfig) -> Fields:
    settings = config.evaluation
    if given := [name for name in _OF_THE_LOSS if getattr(settings, name)]:
        raise UserError(f"{given[0]} is set, and no loss tells how good a student is.", "Give prompts instead.")
    options = settings.model_dump(include={"seed", "use_ema", "num_samples"}) | config.runtime.model_dump()
    return options | _prompts(first, home, settings)


def _size(first: Subject, settings: EvaluationConfig) -> Fields:
    record = first.checkpoints[-1].record["recipe"]
    frames, *sides = settings.preview_size or (record["num_frames"], *record["image_size"])
    return {"num_frames": frames, "image_size": sides}


def _teacher_options(subject: Subject, settings: EvaluationConfig) -> Fields:
    """At strength 0 a student is its teacher. That has its own steps, and the guidance that it taught with."""
    taught = subject.config.distillation_options().model_dump(
        include={"guidance_scale", "negative_prompt"}, exclude_none=True
    )
    given = settings.model_dump(include={"sampling_steps", "guidance_scale", "fast"}, exclude_none=True)
    return taught | given | {"lora_strength": 0}


def _teacher_digest(found: Checkpoint, options: Fields) -> str:
    configs = [found.record["objectives"][name]["config"] for name in found.experts or [found.main_network]]
    loras = [[(entry["digest"], entry["strength"]) for entry in each.get(BASE_LORAS, ())] for each in configs]
    return value_digest([[each["base_sampled_digest"] for each in configs], loras, options])


def _trained_prompts(subject: Subject) -> set[str]:
    with suppress(UserError), logging_only_errors():  # they may be on another machine
        return {request.prompt for request in open_prompt_set(subject.config).requests}
    return set()


def _column(sampler: ColumnSampler, found: Checkpoint, options: Fields, name: str) -> tuple[int, list[OfPrompt]]:
    """Return the passes of a video, and each prompt's videos with their scores."""
    made: dict[int, list[tuple[str, str, float, float, np.ndarray]]] = defaultdict(list)
    for video in sampler.videos(found.path, options, name):
        measured = scores.motion(video.pixels), scores.saturation(video.pixels), scores.thumbnail(video.pixels)
        made[video.number // sampler.shared["num_samples"]].append((video.prompt, video.file, *measured))
    prompts = []
    for _, videos in sorted(made.items()):
        texts, files, motions, saturations, thumbnails = zip(*videos, strict=True)
        means = float(np.mean(motions)), float(np.mean(saturations))
        prompts.append(OfPrompt(texts[0], files, *means, scores.variety(thumbnails)))
    return video.settings.steps_taken * (1 + video.settings.is_guided), prompts


def evaluate_students(subjects: Sequence[Subject], home: Path, folder: Path, config: EvaluateConfig) -> list[Column]:
    settings = config.evaluation
    sampler = ColumnSampler(_shared_options(subjects[0], home, config), _size(subjects[0], settings), folder)
    by_teacher: dict[str, list[tuple[int, Subject]]] = defaultdict(list)
    for number, subject in enumerate(subjects, 1):
        by_teacher[_teacher_digest(subject.checkpoints[-1], _teacher_options(subject, settings))].append(
            (number, subject)
        )
    device.start(config.runtime)
    verdicts = [kernel_trial.for_sampling(sampler.config(each.checkpoints[-1].path, {})) for each in subjects]
    card.open_card()
    kernel_trial.agree(kernel_trial.strictest(verdicts))
    columns: list[Column] = []
    with interruptible():
        for students in by_teacher.values():
            (number, first), teacher = students[0], len(columns)
            log.info("Sampling the teacher of %s", first.name)
            options, name = _teacher_options(first, settings), f"run-{number}-teacher"
            columns.append(Column(first.name, 0, teacher, *_column(sampler, first.checkpoints[-1], options, name)))
            for number, subject in students:
                for found in subject.checkpoints:
                    step = found.record["step"]
                    log.info("Sampling %s at step %d", subject.name, step)
                    made = _column(sampler, found, {}, f"run-{number}-step-{step:08d}")
                    columns.append(Column(subject.name, step, teacher, *made))
            sampler.release()
    seen = {each.prompt for each in columns[0].prompts} & set().union(*map(_trained_prompts, subjects))
    write_comparison(folder, columns, {"prompts_trained_on": len(seen), **device.label()})
    return columns
