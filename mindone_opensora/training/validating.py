"""One validation of a run: the held-out scores and the previews of the weights that it produces."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.training.agreement import failing_together
from mindone_opensora.training.metrics import writing
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.step import TrainStep
from mindone_opensora.training.validation import Validation


class Validating(NamedTuple):
    held_out: Validation | None
    objective: Objective
    steps: Mapping[str, TrainStep]  # one network, or two experts
    topology: Topology
    exchange: Exchange
    agreeing: Exchange  # the ranks that learn of a pass that fails on one of them

    def _scores(self, prefix: str, videos: Path) -> dict[str, float]:
        """Each expert is scored on its own side of the boundary. The pair's loss is the mean of the two."""
        if not self.held_out:
            return {}
        by_network = {}
        for name, step in self.steps.items():
            step.take_seat()
            by_network[name] = self.held_out.run(
                self.objective, step, self.topology, self.exchange, videos, self.agreeing
            )
        scores, *others = by_network.values()
        if others:
            losses = {f"{name}_loss": own["loss"] for name, own in by_network.items()}
            scores = {"loss": float(np.mean(list(losses.values()))), **losses}
        return {prefix + name: value for name, value in scores.items()}

    @contextmanager
    def scored(self, folder: Path) -> Iterator[dict[str, float]]:
        """The networks hold their moving averages, if they have any, for the length of the block."""
        averaging = [step for step in self.steps.values() if "ema" in step.slots]
        both = any(step.trained.score for step in averaging)  # an autoencoder is scored with either weights
        scores = self._scores("val_", folder) if both else {}
        with ExitStack() as stack:
            for step in averaging:
                stack.enter_context(step.averaged_weights())
            yield scores | (self._scores("val_ema_", folder / "ema") if both else self._scores("val_", folder))

    def write_previews(self, folder: Path) -> None:
        with failing_together(self.agreeing), writing(folder):
            unfinished = folder.with_name(f".partial-{folder.name}")
            self.objective.write_previews(unfinished, self.topology.is_rank_zero)
            if self.topology.is_rank_zero and self.objective.has_previews:
                unfinished.rename(folder)
