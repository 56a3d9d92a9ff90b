"""Scores and samples the weights of one run, for `evaluate`."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend import device, transfers
from mindone_opensora.backend.graph import Batch, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest
from mindone_opensora.commands.evaluated_weights import Subject
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.few_steps import FewSteps
from mindone_opensora.diffusion.passes import Streamed, streamed_loss
from mindone_opensora.diffusion.process import END_TIME
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.layers.streaming import stream_blocks
from mindone_opensora.media import scores
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.topology import ALONE, ONE_PROCESS
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.objective import produced
from mindone_opensora.training.previews import Previews
from mindone_opensora.training.validation import Validation
from mindone_opensora.weights import run
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import Checkpoint
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

Inputs = list[tuple[int, list[Batch]]]  # each batch's number of clips, and its inputs at each noise level
PreviewsFor = Callable[[DiffusionModel, Fields, FewSteps | None], Previews]  # of a model and of its run's record


def _objective_of(subject: Subject) -> tuple[Denoising, bool]:
    """Also return whether it starts from the run's starting weights."""
    try:
        return subject.objective_at_the_start(), True
    except UserError as error:
        objective = subject.objective()
        log.warning("The starting weights of %s are left out: %s", subject.name, error.message)
        return objective, False


class Scorer:
    """Holds one run's network, into which each of its weights is read in turn."""

    def __init__(self, subject: Subject, held_out: Validation, previews_for: PreviewsFor, shape: BatchShape) -> None:
        objective, self.has_start = _objective_of(subject)
        self.subject, self.held_out, self.objective = subject, held_out, objective
        shapes = [shape, *(BatchShape(len(each.clips), *each.bucket) for each in held_out.batches)]
        objective.previews = self.previews = previews_for(
            objective.model, objective.record_at(shape), objective.few_steps
        )
        held_out.dataset = objective.with_companions(held_out.dataset, held_out.data)
        objective.check_settings(held_out.dataset, shapes)
        objective.check_inputs(held_out.dataset)
        dynamic = len(set(shapes[1:])) > 1 or objective.varies_shapes
        trained, self.frozen = objective.build(shapes, dynamic, ALONE)
        self.trained = {name: trained[name] for name in produced(trained)}
        self.first = next(iter(self.trained.values()))
        self.loss: Graph | Streamed
        self._streamed: set[str] = set()
        if subject.config.streams and transfers.are_possible():  # the card may be too small for the whole model
            self._streamed = stream_blocks(self.frozen[0].network, subject.config.parallel)
            self.loss = streamed_loss(self.first.loss)
        else:
            self.loss = Graph(self.first.loss, self.first.inputs, dynamic, "the loss")
        self._values: dict[str, Weights] = {}
        self._in_network: Weights | None = None

    @cached_property
    def kind(self) -> str:
        """Runs of one kind can be scored on the same noised clips, at whatever times they were trained."""
        model, side = self.objective.model, self.subject.config.model.side()
        networks = [self.subject.config.family, repr(model.architecture), model.vae.source, model.text.source]
        signals, _ = model.process.mixture(np.arange(END_TIME))
        boundary = side and getattr(model.training_times((1, 1, 1)), "boundary_ratio", None)
        return value_digest(
            [networks, np.asarray(signals).tolist(), [field.name for field in self.first.inputs], boundary]
        )

    def expert_of(self, network: str) -> str | None:
        return network if len(self.trained) > 1 else self.subject.config.model.side()

    def inputs(self) -> dict[str | None, Inputs]:
        """Return each expert's, or under None those of the one network."""
        batches = self.held_out.own_batches(ONE_PROCESS)
        both = [(len(batch.clips), self.held_out.inputs(self.objective, place, batch)) for place, batch in batches]
        return {
            self.expert_of(name): [(clips, list(map(each.held_out_inputs, levels))) for clips, levels in both]
            for name, each in self.trained.items()
        }

    def _read(self, found: Checkpoint | None, name: str, ema: bool) -> Weights:
        """An expert's are read at once, as they are needed again after the other's."""
        if not found:
            return self.trained[name].start
        if not found.experts:
            return found.weights(ema)
        weights = Checkpoint(found.path, name).weights(ema)
        return dataclasses.replace(weights, read={key: weights.read(key) for key in weights.shapes}.__getitem__)

    def bring_in(self, name: str) -> None:
        own, values = self.trained[name], self._values[name]
        if values is self._in_network:
            return
        for network, weights in self.frozen if own.base else ():
            if self._in_network:
                device.discard(named_parameters(network).values())
            loading.load_into(network, own.base or weights, streamed=self._streamed)
        named = named_parameters(own.network)
        if self.objective.adapters:  # what a LoRA carries besides is in its model
            shapes = {key: shape for key, shape in values.shapes.items() if key in named}
            loading.load_into(own.network, dataclasses.replace(values, shapes=shapes))
        else:
            loading.load_into(own.network, values)
        self._in_network = values

    def load_each(self, ema: bool) -> Iterator[int]:
        """Choose each of the weights in turn, and yield their step."""
        for network, weights in () if self.first.base else self.frozen:
            loading.load_into(network, weights, streamed=self._streamed)
        waiting: list[Checkpoint | None] = [None] if self.has_start else []
        waiting += self.subject.checkpoints
        for each in waiting:
            try:
                self._values = {name: self._read(each, name, ema) for name in self.trained}
                self.bring_in(next(iter(self.trained)))
            except run.RemovedError as error:
                log.warning("%s It is left out.", error.message)
                if each and (newer := self.subject.successor(each)):
                    waiting.append(newer)
            else:
                yield each.record["step"] if each else 0

    def losses(self, network: str, inputs: Inputs) -> list[float]:
        self.bring_in(network)
        values = [[float(to_array(self.loss(one)[0])) for one in levels] for _, levels in inputs]
        return np.average(values, 0, weights=[clips for clips, _ in inputs]).tolist()

    def samples(self, folder: Path, page: Path) -> list[dict[str, Any]]:
        made = []
        previews = self.previews.made(self.objective.network, self.bring_in if self.first.base else None)
        for number, (_, latents, generation) in enumerate(previews):
            pixels = generation.decode(latents)
            path = folder / f"{number:03d}.{'mp4' if len(pixels) > 1 else 'png'}"
            write_clip(path, pixels, generation.settings.fps)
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
