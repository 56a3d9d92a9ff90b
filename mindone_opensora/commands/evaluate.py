"""`evaluate`: checkpoints and their starting weights, on the same held-out batches, prompts and noise."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mindone_opensora.backend import card, device
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.evaluate_shortcuts import evaluate_shortcuts
from mindone_opensora.commands.evaluate_students import evaluate_students
from mindone_opensora.commands.evaluated_weights import Subject, open_subject
from mindone_opensora.commands.scorer import Inputs, PreviewsFor, Scorer
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig, PreviewConfig
from mindone_opensora.config.tools import EvaluateConfig, EvaluationConfig
from mindone_opensora.data.losses import caption_fault
from mindone_opensora.data.windows import opening_view
from mindone_opensora.reports.evaluation import Result, claim_folder, write_evaluation
from mindone_opensora.reports.shortcuts import Way
from mindone_opensora.reports.students import Column
from mindone_opensora.training.previews import Asked, Previews, asked_for
from mindone_opensora.training.validation import Validation
from mindone_opensora.weights import run

log = logging.getLogger(__name__)

_PROMPTS = 4


def _held_out(first: DiffusionConfig, settings: EvaluationConfig) -> Validation:
    given = settings.model_dump(
        include={"val_csv_path", "val_video_folder", "val_batches", "num_eval_timesteps"}, exclude_none=True
    )
    held_out = first.validation.model_copy(update=({"val_video_folder": None} if settings.val_csv_path else {}) | given)
    if not held_out.val_csv_path:
        raise UserError("The run had no held-out clips.", "Name a table of clips that it never saw in --val_csv_path.")
    return Validation(held_out, first.data, first.run.seed, needs_captions=True, caption_fault=caption_fault(first))


def _asked(first: Subject, held_out: Validation, settings: EvaluationConfig, folder: Path) -> list[Asked]:
    """Choose the prompts, and the files that the model's conditions need with them."""
    objective, preview = first.objective(), first.config.preview
    if settings.prompt_path:
        preview = PreviewConfig(preview_prompt_path=settings.prompt_path)
    elif settings.captions:
        preview = PreviewConfig(preview_prompts=settings.captions, preview_images=settings.reference_path)
    if asked := asked_for(preview, held_out.data, objective.model):
        return asked
    dataset = objective.with_companions(held_out.dataset, held_out.data)
    record = first.checkpoints[-1].record["recipe"]
    usual = first.config.preview.preview_size or (int(record["num_frames"]), *record["image_size"])
    frames, height, width = settings.preview_size or usual
    distinct = list({dataset.caption(clip): clip for clip in range(len(dataset))}.values())
    for number, clip in enumerate(distinct[:: -(-len(distinct) // _PROMPTS)]):
        view = opening_view(dataset.options_of(clip, held_out.data), (frames, height, width))
        directing = (each for each in objective.model.conditions if each.example_share == 1)
        examples = [each.example(dataset, clip, view, folder, number) for each in directing]
        asked.append(Asked(dataset.caption(clip), {key: files[key] for files in examples for key in files}))
    return asked


def _previews(first: Subject, held_out: Validation, settings: EvaluationConfig, folder: Path) -> PreviewsFor:
    """All runs are sampled alike, as the first one's previews are unless the user says otherwise."""
    asked, own = _asked(first, held_out, settings, folder), first.config.preview
    config = own.model_copy(update={"preview_size": settings.preview_size or own.preview_size})
    options = settings.model_dump(include={"seed", "sampling_steps", "guidance_scale", "fast"}, exclude_none=True)
    decided = options.keys() & settings.model_fields_set | (
        {"image_size", "resolution", "num_frames"} if settings.preview_size else set()
    )
    for place, each in enumerate(asked):  # as in `sample`, a flag goes before a row
        kept = {name: value for name, value in each.settings.settings.items() if name not in decided}
        asked[place] = each._replace(settings=each.settings._replace(settings=kept))
    return lambda model, record, few_steps: Previews(model, asked, config, record, options, few_steps)


def evaluate(paths: Sequence[Path], config: EvaluateConfig) -> Sequence[Result | Column | Way]:
    config.evaluation.check_complete()
    if config.evaluation.int8 or config.evaluation.sparsity:
        return evaluate_shortcuts(paths, config)
    subjects = [open_subject(path, config) for path in dict.fromkeys(paths)]
    home = paths[0].resolve().parents[1] if (paths[0] / run.RECORD).is_file() else paths[0]
    folder = Path(config.evaluation.output_path or home / "evaluation")
    claim_folder(folder)
    by_kind = {each.config.learns_from_prompts: each.name for each in subjects}
    if len(by_kind) > 1:
        raise UserError(f"{by_kind[True]} is distilled, and {by_kind[False]} is not.", "Evaluate them apart.")
    if subjects[0].config.learns_from_prompts:
        return evaluate_students(subjects, home, folder, config)
    return _evaluate_losses(subjects, folder, config)


def _evaluate_losses(subjects: Sequence[Subject], folder: Path, config: EvaluateConfig) -> Sequence[Result | Column]:
    settings, first, record = config.evaluation, subjects[0].config, subjects[0].checkpoints[-1].record["recipe"]
    if "num_samples" in settings.model_fields_set:
        raise UserError("num_samples is for distilled runs.", "Leave it out, or repeat a prompt.")
    held_out = _held_out(first, settings)
    device.start(config.runtime)
    verdicts = [kernel_trial.for_training(each.config, each.checkpoints[-1]) for each in subjects]
    card.open_card()
    kernel_trial.agree(kernel_trial.strictest(verdicts))
    previews_for = _previews(subjects[0], held_out, settings, folder)
    shape = BatchShape(1, int(record["num_frames"]), *record["image_size"])
    results: list[Result] = []
    inputs: dict[tuple[str, str | None], Inputs] = {}  # by the runs' kind and the expert, whose losses compare
    with interruptible():
        for number, subject in enumerate(subjects, 1):
            scorer = Scorer(subject, held_out, previews_for, shape)
            groups = {name: (scorer.kind, scorer.expert_of(name)) for name in scorer.trained}
            if not inputs.keys() >= set(groups.values()):
                inputs |= {
                    key: own for side, own in scorer.inputs().items() if (key := (scorer.kind, side)) not in inputs
                }
            scorer.objective.model.text.release()
            for step in scorer.load_each(settings.use_ema):
                log.info("Evaluating %s at step %d", subject.name, step)
                losses = {key: scorer.losses(name, inputs[key]) for name, key in groups.items()}
                samples = scorer.samples(folder / f"run-{number}-step-{step:08d}", folder)
                is_best = step == subject.best_step
                for key, own in losses.items():
                    results.append(Result(subject.name, step, is_best, list(inputs).index(key), own, samples, key[1]))
            scorer.release()
    if not results:
        raise UserError("All of the weights were removed meanwhile.", "Name the run's folder, not one checkpoint.")
    facts = {"prompts": scorer.previews.prompts, "val_csv_path": held_out.table, **device.label()}
    write_evaluation(folder, results, facts | {"held_out_clips": sum(len(each.clips) for each in held_out.batches)})
    return results
