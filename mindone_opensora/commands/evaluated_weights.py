"""Chooses the weights that `evaluate` compares, from runs that may still be training."""

import logging
import os
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.stored import stored_config
from mindone_opensora.config.tools import EvaluateConfig
from mindone_opensora.data.cache import without_stores
from mindone_opensora.modeling.start_loras import as_it_began
from mindone_opensora.training.best import read_best
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.expert_pair import open_denoising
from mindone_opensora.training.sources import SOURCE_OPTIONS
from mindone_opensora.weights import run
from mindone_opensora.weights.lora.kept import BASE_LORAS
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    """One argument of the command."""

    name: str
    checkpoints: list[Checkpoint]
    config: DiffusionConfig
    best_step: int | None

    def objective(self) -> Denoising:
        """As for resuming the run. It holds no starting weights of a whole model."""
        return open_denoising(self.config, self.checkpoints[-1].resumed_config)

    def objective_at_the_start(self) -> Denoising:
        """Raise a UserError if the weights that the run began with are gone. A LoRA's checkpoint names its model."""
        if self.checkpoints[-1].is_lora:
            objective = self.objective()
            for name, each in objective.starts.items():
                objective.start_loras[name] = as_it_began(
                    objective.start_loras[name], each, objective.model.architecture
                )
            return objective
        config, start = self.config, self.checkpoints[-1].record.get("start")
        if start:
            model = config.model.model_copy(update={"pretrained_model_path": start["source"]})
            objective = open_denoising(config.model_copy(update={"model": model}))
            if objective.start.record().get("sampled_digest") != start.get("sampled_digest"):
                raise UserError(f"{start['source']} holds other weights now.")
            if objective.start_loras["denoiser"].record.get(BASE_LORAS) != start.get(BASE_LORAS):
                raise UserError("base_lora_path holds other LoRAs now.")
            return objective
        objective = open_denoising(config)
        # An earlier release noted only the option, which may name a run that has gone on since.
        if (weights := objective.start.weights) and (source := weights.files[0].with_name(run.RECORD)).exists():
            own = self.checkpoints[-1].path / run.RECORD
            if own.exists() and source.stat().st_mtime > own.stat().st_mtime:
                raise UserError(f"{weights.origin} was saved after this run.")
        return objective

    def successor(self, removed: Checkpoint) -> Checkpoint | None:
        """A run's newest checkpoint is removed only for a newer one, which takes its place."""
        newer = (
            run.list_checkpoints(Path(self.name))[-1:]
            if removed.record["step"] >= self.checkpoints[-1].record["step"]
            else []
        )
        return Checkpoint(newer[0]) if newer and run.checkpoint_step(newer[0]) > removed.record["step"] else None


def spread(paths: list[Path], count: int, best: Path | None) -> list[Path]:
    """Choose the newest, the best, and others evenly."""
    places = np.linspace(len(paths) - 1, 0, count).round().astype(int)
    order = dict.fromkeys([paths[-1], *filter(None, [best]), *(paths[place] for place in places[::-1])])
    return sorted(list(order)[:count], key=run.checkpoint_step)


def _stored_config(newest: Checkpoint, config: EvaluateConfig) -> DiffusionConfig:
    settings, remembered = deepcopy(newest.record["config"]), newest.record["recipe"]
    # The options may hold paths from another working folder, and the record has them whole.
    places = {name: remembered[name] for name in SOURCE_OPTIONS if os.path.exists(remembered.get(name) or "")}
    for section in (part for part in settings.values() if isinstance(part, dict)):
        section |= {name: place for name, place in places.items() if name in section}
    own = stored_config(str(newest.path / run.RECORD), settings)
    if not isinstance(own, DiffusionConfig):
        raise UserError(f"{newest.path} holds an autoencoder.", "Score it with `reconstruct`.")
    return own.model_copy(update={"runtime": config.runtime, "data": without_stores(own.data)})


def open_subject(path: Path, config: EvaluateConfig) -> Subject:
    best = None
    if (path / run.RECORD).is_file():
        paths = [path]
    elif found := run.list_checkpoints(path):
        best = read_best(path)
        paths = spread(found, config.evaluation.max_checkpoints, best and run.checkpoint_path(path, best.step))
        if len(paths) < len(found):
            log.info("Taking %d of the %d checkpoints of %s; max_checkpoints takes more.", len(paths), len(found), path)
    else:
        raise UserError(
            f"{path} holds no checkpoint.", "Name the output_path of a training run, or a checkpoint in it."
        )
    try:
        checkpoints = list(map(Checkpoint, paths))
    except run.RemovedError:
        return open_subject(path, config)
    return Subject(str(path), checkpoints, _stored_config(checkpoints[-1], config), best.step if best else None)
