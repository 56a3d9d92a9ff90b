"""`evaluate`: checkpoints and their starting weights, on the same held-out batches, prompts and noise."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend import card, device
from mindone_opensora.backend.graph import Batch, Graph, to_array
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.commands.evaluated_weights import Subject, open_subject
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig, PreviewConfig
from mindone_opensora.config.tools import EvaluateConfig, EvaluationConfig
from mindone_opensora.data.losses import caption_fault
from mindone_opensora.diffusion.process import END_TIME
from mindone_opensora.media import scores
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.topology import ALONE, ONE_PROCESS
from mindone_opensora.reports.evaluation import Result, claim_folder, write_evaluation
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.previews import Asked, Previews, asked_for
from mindone_opensora.training.validation import Validation
from mindone_opensora.weights import run
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)

_PROMPTS = 4
PreviewsFor = Callable[[DiffusionModel, Fields], Previews]  # of a model and of what its run remembers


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
    if settings.captions or settings.reference_path:
        if settings.reference_path and len(settings.reference_path) != len(settings.captions):
            raise UserError("reference_path must name one image for each of captions.", "Give both, or neither.")
        preview = PreviewConfig(preview_prompts=settings.captions, preview_images=settings.reference_path)
    if asked := asked_for(preview, held_out.data, objective.model):
        return asked
    dataset = objective.with_companions(held_out.dataset, held_out.data)
    distinct = list({dataset.caption(clip): clip for clip in range(len(dataset))}.values())
    for number, clip in enumerate(distinct[:: -(-len(distinct) // _PROMPTS)]):
        examples = [condition.example(dataset, clip, folder, number) for condition in objective.model.conditions]
        asked.append((dataset.caption(clip), {key: files[key] for files in examples for key in files}))
    return asked


def _objective_of(subject: Subject) -> tuple[Denoising, bool]:
    """Also return whether it starts from the run's starting weights. A LoRA's checkpoint names its model."""
    if subject.checkpoints[-1].is_lora:
        return subject.objective(), True
    try:
        return subject.objective_at_the_start(), True
    except UserError as error:
        objective = subject.objective()
        log.warning("The starting weights of %s are left out: %s", subject.name, error.message)
        return objective, False


def _previews(first: Subject, held_out: Validation, settings: EvaluationConfig, folder: Path) -> PreviewsFor:
    """All runs are sampled alike, as the first one's previews are unless the user says otherwise."""
    asked, own = _asked(first, held_out, settings, folder), first.config.preview
    config = own.model_copy(update={"preview_size": settings.preview_size or own.preview_size})
    options = settings.model_dump(include={"seed", "sampling_steps", "guidance_scale", "fast"}, exclude_none=True)
    return lambda model, record: Previews(model, asked, config, record, options)


class _Scorer:
    """Holds one run's network, into which each of its weights is read in turn."""

    def __init__(self, subject: Subject, held_out: Validation, previews_for: PreviewsFor, shape: BatchShape) -> None:
        objective, self.has_start = _objective_of(subject)
        self.subject, self.held_out, self.objective = subject, held_out, objective
        shapes = [shape, *(BatchShape(len(each.clips), *each.bucket) for each in held_out.batches)]
        objective.previews = self.previews = previews_for(objective.model, objective.record_at(shape))
        held_out.dataset = objective.with_companions(held_out.dataset, held_out.data)
        objective.check_settings(held_out.dataset, shapes)
        objective.check_inputs(held_out.dataset)
        dynamic = len(set(shapes[1:])) > 1
        trained, self.frozen = objective.build(shapes, dynamic, ALONE)
        self.trained = trained["denoiser"]
        self.loss = Graph(self.trained.loss, self.trained.inputs, dynamic, "the loss")

    @cached_property
    def kind(self) -> str:
        """Runs of one kind can be scored on the same noised clips, at whatever times they were trained."""
        model = self.objective.model
        networks = [self.subject.config.family, repr(model.architecture), model.vae.source, model.text.source]
        signals, _ = model.process.mixture(np.arange(END_TIME))
        return value_digest([networks, np.asarray(signals).tolist(), [field.name for field in self.trained.inputs]])

    def inputs(self) -> list[tuple[int, list[Batch]]]:
        """Return each batch's number of clips, and its inputs at each noise level."""
        batches = self.held_out.own_batches(ONE_PROCESS)
        return [(len(batch.clips), self.held_out.inputs(self.objective, place, batch)) for place, batch in batches]

    def load_each(self, ema: bool) -> Iterator[int]:
        """Read each of the weights into the network, and yield their step."""
        for network, weights in self.frozen:
            loading.load_into(network, weights)
        waiting: list[Checkpoint | None] = [None] if self.has_start else []
        waiting += self.subject.checkpoints
        for each in waiting:
            try:
                loading.load_into(self.trained.network, each.weights(ema) if each else self.trained.start)
            except run.RemovedError as error:
                log.warning("%s It is left out.", error.message)
                if each and (newer := self.subject.successor(each)):
                    waiting.append(newer)
            else:
                yield each.record["step"] if each else 0

    def losses(self, inputs: list[tuple[int, list[Batch]]]) -> list[float]:
        values = [[float(to_array(self.loss(one)[0])) for one in levels] for _, levels in inputs]
        return np.average(values, 0, weights=[clips for clips, _ in inputs]).tolist()

    def samples(self, folder: Path, page: Path) -> list[dict[str, Any]]:
        settings, made = self.previews.settings, []
        for number, latents in enumerate(self.previews.latents(self.objective.network)):
            pixels = self.previews.generation.decode(latents)
            write_clip(path := folder / f"{number:03d}.{'mp4' if len(pixels) > 1 else 'png'}", pixels, settings.fps)
            made.append(
                {
                    "file": path.relative_to(page).as_posix(),
                    "motion": scores.motion(pixels),
                    "flicker": scores.flicker(pixels),
                }
            )
        return made

    def release(self) -> None:
        device.discard(self.objective.network.get_parameters())
        for encoder in self.objective.model.video_encoders():
            encoder.release()


def evaluate(paths: Sequence[Path], config: EvaluateConfig) -> list[Result]:
    settings = config.evaluation
    subjects = [open_subject(path, config) for path in dict.fromkeys(paths)]
    first, record = subjects[0].config, subjects[0].checkpoints[-1].record["recipe"]
    home = paths[0].resolve().parents[1] if (paths[0] / run.RECORD).is_file() else paths[0]
    folder = Path(settings.output_path or home / "evaluation")
    claim_folder(folder)
    held_out = _held_out(first, settings)
    device.start(config.runtime)
    verdicts = [kernel_trial.for_training(each.config, each.checkpoints[-1]) for each in subjects]
    card.open_card()
    kernel_trial.agree(kernel_trial.strictest(verdicts))
    previews_for = _previews(subjects[0], held_out, settings, folder)
    shape = BatchShape(1, int(record["num_frames"]), *record["image_size"])
    results: list[Result] = []
    inputs: dict[str, list[tuple[int, list[Batch]]]] = {}  # by the runs' kind
    with interruptible():
        for number, subject in enumerate(subjects, 1):
            scorer = _Scorer(subject, held_out, previews_for, shape)
            if scorer.kind not in inputs:
                inputs[scorer.kind] = scorer.inputs()
            scorer.objective.model.text.release()
            for step in scorer.load_each(settings.use_ema):
                log.info("Evaluating %s at step %d", subject.name, step)
                losses, group = scorer.losses(inputs[scorer.kind]), list(inputs).index(scorer.kind)
                samples = scorer.samples(folder / f"run-{number}-step-{step:08d}", folder)
                results.append(Result(subject.name, step, step == subject.best_step, group, losses, samples))
            scorer.release()
    if not results:
        raise UserError("All of the weights were removed meanwhile.", "Name the run's folder, not one checkpoint.")
    facts = {"prompts": scorer.previews.prompts, "val_csv_path": held_out.table, **device.label()}
    write_evaluation(folder, results, facts | {"held_out_clips": sum(len(each.clips) for each in held_out.batches)})
    return results
