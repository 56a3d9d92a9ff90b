"""One trained network's graphs and state: gradients, accumulation, clipping, the update and the moving average.

Only the gradient graph sees a batch. The others are static, so a new bucket compiles nothing.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend import device, fast_kernels, transfers
from mindone_opensora.backend.compile_cache import CompileCache
from mindone_opensora.backend.graph import Batch, Field, Graph, Outermost, from_array, to_array
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import OptimizerConfig, ShardingConfig
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.diffusion.passes import Named, Streamed, StreamedGradients, streamed_loss
from mindone_opensora.layers.parameter import Trainable
from mindone_opensora.parallel.collectives import all_gather
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.layout import FlatBuffer, Piece, Reader
from mindone_opensora.parallel.sharding import Sharding
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.planning.setup import EVERYTHING, Kept
from mindone_opensora.training.ema import MovingAverage
from mindone_opensora.training.objectives.objective import Trained
from mindone_opensora.training.optim import SLOTS, Coefficients, DeviceAdamW, HostAdamW, Part
from mindone_opensora.training.recomputation import recompute_blocks
from mindone_opensora.training.schedule import LossScale
from mindone_opensora.weights.store import Weights

_LOSS_SCALE = Field("loss_scale", "float32", ())


class _Gradients(Outermost):
    def __init__(self, loss: nn.Cell, sharding: Sharding) -> None:
        super().__init__(auto_prefix=False)
        self.loss = loss
        self.pack = sharding.pack
        self.differentiate = ops.value_and_grad(self.scaled, None, ParameterTuple(sharding.trainable), has_aux=True)

    def scaled(self, scale: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, details = self.loss(*inputs)
        return loss * scale, loss, details

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        (_, loss, details), gradients = self.differentiate(*inputs)
        return (loss, details) + self.pack(gradients)


class _Add(nn.Cell):
    def construct(self, *both: Tensor) -> list[Tensor]:
        half = len(both) // 2
        return [both[index].astype(ms.float32) + both[half + index].astype(ms.float32) for index in range(half)]


class Outcome(NamedTuple):
    losses: list[float]  # of this rank's batches
    details: np.ndarray  # the means of the loss's named details, and of the further terms
    grad_norm: float  # before clipping; if it is not finite, nothing was changed


def whole_reader(weights: Weights) -> Reader:
    read = lru_cache(1)(weights.read)
    return lambda name, start, stop: read(name).reshape(-1)[start:stop]


class Seat:
    """The frozen network in which experts take turns. Those of one set of adapters also share their graphs."""

    def __init__(self, frozen: Sharding) -> None:
        self.frozen = frozen
        self.steps: list[TrainStep] = []
        self.holders: dict[Trainable, TrainStep] = {}  # whose values each set of adapters has
        self._base: Weights | None = None

    def load(self, base: Weights) -> None:
        if base is self._base:
            return
        transfers.wait()  # for an average's copy of what is about to leave
        for step in self.steps:
            if step.trained.base is not base:
                step.optimizer.leave_the_card()
        if self._base:
            device.discard(self.frozen.parameters.values())  # or the graphs would hold them beside the new ones
        self._base = None
        with doing(f"Loading {base.origin}"):
            self.frozen.load(whole_reader(base))
        self._base = base


class TrainStep:
    def __init__(
        self,
        trained: Trained,
        config: OptimizerConfig,
        parallel: ShardingConfig,
        world: Group,
        *,
        kept: Kept,
        dynamic: bool,
        seat: Seat | None = None,
        streams: bool = False,
    ) -> None:
        """It `streams` if the network under its adapters has a `BlockStream`."""
        config = config.model_copy(update=trained.optimizer)
        self.trained, self.config, self.world, self.kept, self.seat = trained, config, world, kept, seat
        if first := next((s for s in (seat.steps if seat else ()) if s.trained.network is trained.network), None):
            self.sharding: Sharding = first.sharding
            self._gradients: Graph | StreamedGradients = first._gradients
            self._loss_only: Graph | Streamed = first._loss_only
        elif streams:
            self.sharding = sharding = Sharding(trained.network, parallel.zero_stage, world)
            self._gradients = StreamedGradients(trained.loss, _LOSS_SCALE, sharding.trainable, sharding.pack, dynamic)
            self._loss_only = streamed_loss(trained.loss)
        else:
            self.sharding = Sharding(trained.network, parallel.zero_stage, world, parallel.offload_parameters)
            if kept != EVERYTHING:
                recompute_blocks(trained.network.units(), kept)
            fields = (_LOSS_SCALE, *trained.inputs)
            self._gradients = Graph(_Gradients(trained.loss, self.sharding), fields, dynamic, "the training step")
            self._loss_only = Graph(trained.loss, trained.inputs, title="the validation loss")
        if seat:
            seat.steps.append(self)
        self._add = _Add()
        self._to_owners = all_gather(world if self.sharding.owners.size == 1 else ALONE)
        self.optimizer = HostAdamW() if parallel.offload_optimizer else DeviceAdamW()
        fp16 = any(parameter.dtype == ms.float16 for parameter in self.sharding.trainable)
        self.loss_scale = LossScale.from_config(self.config, fp16)
        self.updates = 0  # those that were applied
        self.was_skipped = False  # its latest update
        averages = config.use_ema and trained.averaged
        self._average = MovingAverage(config.ema_decay, config.ema_warmup) if averages else None
        self._average_is_behind = False
        self._copies_weights = device.current() == "Ascend" and not parallel.offload_optimizer  # to average them
        self._frozen: list[np.ndarray] = []  # this rank's part, so that checkpoints keep them unrounded
        self._sum: Sequence[Tensor] = ()
        self._results: list[tuple[Tensor, Tensor, list[Tensor]]] = []  # the loss, its details, and the further terms
        self._carried: dict[str, np.ndarray] = {}  # tensors that are no parameters, which rank 0 saves
        self._slot_in_use = "weights"

    def keep_compiled(self, folder: Path, settings: Any, exchange: Exchange) -> None:
        """The gradient graph takes nearly all of the compile time, unless it is that of one block."""
        if not isinstance(self._gradients, Graph):
            return
        key = [settings, self.trained.config, self.world, self.kept, os.environ.get(fast_kernels.FLAGS)]
        own = folder / f"rank-{self.world.rank}"
        self._gradients.cache = CompileCache(own, key, lambda found: bool(exchange.numbers([found]).all()))

    def load(self, readers: dict[str, Reader]) -> None:
        """Fill the network and the optimizer. Slots that have no reader start as in a new run."""
        weights, own = readers["weights"], [self.sharding.own_part]
        self.sharding.load(weights)
        self._frozen = [buffer.fill(weights, own) for buffer in self.sharding.frozen_buffers]
        for name, shape in self.trained.start.shapes.items() if self.world.rank == 0 else ():
            if name not in self.sharding.parameters:
                self._carried[name] = np.array(weights(name, 0, math.prod(shape)), np.float32)
        for buffer in self.sharding.buffers:
            values = [buffer.fill(readers[s], self.sharding.owned_parts) if s in readers else None for s in SLOTS]
            first = buffer.members[0]
            dtype = self.sharding.parameters[first.name].dtype
            self.optimizer.add(Part(tuple(values), dtype, first.decays, buffer.shaped))  # type: ignore[arg-type]
            if self._average:
                self._average.add(buffer.fill(readers.get("ema", weights), own))

    def take_seat(self) -> None:
        """If it is one of two experts, put its model and its adapters into the network. Every rank must call this."""
        if self.seat and self.trained.base:
            if not self._is_in_the_network():
                self._publish(self._slot_in_use)
                self.seat.holders[self.trained.network] = self
            self.seat.load(self.trained.base)

    def _is_in_the_network(self) -> bool:
        return not self.seat or self.seat.holders.get(self.trained.network) is self

    def _add_gradients(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs: Named = {**batch, "loss_scale": np.array(self.loss_scale.value)}
        if isinstance(self._gradients, Graph) and self._average and self._average_is_behind:
            inputs = self._gradients.uploaded(inputs)
        self._follow()  # the pass leaves the master weights alone
        loss, details, *vectors = self._gradients(inputs)
        if self._sum:
            addends = (*self._sum, *vectors)
            vectors = self._add(*addends)
            device.discard_later(addends)
        self._sum = vectors
        return loss, details

    def accumulate(self, batch: Batch) -> None:
        self.take_seat()
        loss, details = self._add_gradients(batch)
        terms = [self._add_gradients(inputs_of(batch))[0] for inputs_of in self.trained.terms.values()]
        self._results.append((loss, details, terms))
        self.sharding.release()

    def forget_gradients(self) -> None:
        device.discard(self._sum)
        self._sum, self._results = (), []

    def update(self, rate: float) -> Outcome:
        """All ranks get the same norm, so all skip the same updates."""
        squares, *reduced = self.sharding.reduce(*self._sum)
        scale = 1 / (self.world.size * len(self._results) * self.loss_scale.value)
        coefficients = Coefficients.of_update(self.config, self.updates + 1, rate, scale)
        if self._average:  # it reads the weights that are about to change
            (transfers if self._copies_weights else self._average).wait()
        on_device, weights = self.optimizer.update(reduced or self._sum, squares, coefficients)
        self.sharding.publish(*weights)
        device.discard_later((*self._sum, *reduced))
        norm, results, self._sum, self._results = to_array(on_device).item(), self._results, (), []
        self.was_skipped = not math.isfinite(norm)
        self.loss_scale.observe(not self.was_skipped)
        self.updates += not self.was_skipped
        self._average_is_behind = not self.was_skipped
        if not self._copies_weights:
            self._follow()
        named = len(self.trained.details)
        by_batch = [
            [*(to_array(vector)[:named] if named else ()), *(to_array(term).item() for term in terms)]
            for _, vector, terms in results
        ]
        return Outcome([float(to_array(loss)) for loss, _, _ in results], np.mean(by_batch, 0), norm)

    def _follow(self) -> None:
        """Start to blend in the weights of the last update, unless that is done."""
        if not (self._average and self._average_is_behind):
            return
        self._average_is_behind, indices = False, range(len(self.sharding.buffers))
        if self._copies_weights:
            assert isinstance(self.optimizer, DeviceAdamW)
            device.free_spent()  # now, since it would wait for the copy
            weights = [self.optimizer.rows("weights", index, self._own_place(index)) for index in indices]
            self._average.follow_card(weights, self.updates)
        else:
            self._average.follow([self._own_part("weights", index) for index in indices], self.updates)

    def evaluate(self, batch: Batch) -> float:
        loss = float(to_array(self._loss_only(self.trained.held_out_inputs(batch))[0]))
        self.sharding.release()
        return loss

    def score(self, batch: LoadedBatch, first: int, folder: Path | None) -> list[dict[str, float]]:
        scores = self.trained.score(batch, first, folder) if self.trained.score else []
        self.sharding.release()
        return scores

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """The network holds the moving average for the length of the block. Every rank must enter it."""
        self._use("ema")
        yield
        self._use("weights")

    def _use(self, slot: str) -> None:
        self._slot_in_use = slot
        if self._is_in_the_network():
            self._publish(slot)

    def _publish(self, slot: str) -> None:
        parts = []
        for index, buffer in enumerate(self.sharding.buffers):
            dtype = self.sharding.parameters[buffer.members[0].name].dtype
            parts.append(self._to_owners(from_array(buffer.shaped(self._own_part(slot, index)), dtype)))
        self.sharding.publish(*parts)

    def _own_part(self, slot: str, index: int) -> np.ndarray:
        """At every stage, a rank averages and saves only its own part."""
        if slot == "ema" and self._average:
            self._follow()
            return self._average.part(index)
        return self.optimizer.state(slot, index, self._own_place(index))

    def _own_place(self, index: int) -> slice:
        length = self.sharding.buffers[index].part_length
        start = self.sharding.owned_parts.index(self.sharding.own_part) * length
        return slice(start, start + length)

    @property
    def slots(self) -> tuple[str, ...]:
        return (*SLOTS, "ema") if self._average else SLOTS

    def pieces(self, slot: str) -> Iterator[tuple[Piece, Callable[[], np.ndarray]]]:
        """This rank's share of a checkpoint. Each buffer leaves the device when its first piece is read."""
        fetch = lru_cache(1)(partial(self._own_part, slot))
        sources: list[tuple[FlatBuffer, Callable[[], np.ndarray]]] = [
            (buffer, partial(fetch, index)) for index, buffer in enumerate(self.sharding.buffers)
        ]
        if slot in ("weights", "ema"):
            sources += [(b, partial(self._frozen.__getitem__, i)) for i, b in enumerate(self.sharding.frozen_buffers)]
        for buffer, part in sources:
            for piece in buffer.pieces(self.sharding.own_part):
                yield piece, partial(_cut, part, piece)
        for name, values in self._carried.items() if slot in ("weights", "ema") else ():
            yield Piece(name, 0, len(values), 0), values.view

    def record(self) -> dict[str, Any]:
        return {
            "config": self.trained.config,
            "shapes": self.trained.start.shapes,
            "has_ema": bool(self._average),
            "updates": self.updates,
            "was_skipped": self.was_skipped,
            "loss_scale": self.loss_scale.value if self.loss_scale.factor != 1 else None,  # a static one is a setting
            "calm_updates": self.loss_scale.calm_updates,
        }

    def restore(self, record: dict[str, Any]) -> None:
        self.updates, self.was_skipped = record["updates"], record.get("was_skipped", False)
        if self.loss_scale.factor != 1 and record["loss_scale"] is not None:
            self.loss_scale.value, self.loss_scale.calm_updates = record["loss_scale"], record["calm_updates"]


def _cut(part: Callable[[], np.ndarray], piece: Piece) -> np.ndarray:
    return part()[piece.place]
