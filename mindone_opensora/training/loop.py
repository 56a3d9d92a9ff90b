"""The one training loop."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee
from pathlib import Path
from typing import Any

from mindone_opensora.backend import device
from mindone_opensora.backend.interrupts import collecting_stop_requests
from mindone_opensora.backend.peak_rate import peak_flops
from mindone_opensora.backend.profiler import profiled
from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.stopwatch import spent_on
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Batcher, Update
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.training import best, recovery, resume
from mindone_opensora.training.agreement import SkippedClips, failing_together, load_in_agreement
from mindone_opensora.training.lookahead import Lookahead
from mindone_opensora.training.meter import Meter
from mindone_opensora.training.metrics import FILE, VALIDATION_FILE, Metrics
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.outcomes import averaged, results_of, suspect_clips
from mindone_opensora.training.saving import Saver, State, saves_on_the_way
from mindone_opensora.training.schedule import Progress, is_due, learning_rates
from mindone_opensora.training.step import TrainStep
from mindone_opensora.training.trackers import tracking
from mindone_opensora.training.trial import naming_the_bucket
from mindone_opensora.training.validating import Validating
from mindone_opensora.training.validation import Validation

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Trainer:
    config: TrainConfig
    output: Path
    objective: Objective
    steps: dict[str, TrainStep]
    dataset: Dataset
    batcher: Batcher
    validation: Validation | None
    topology: Topology
    exchange: Exchange
    progress: Progress
    saved_step: int = 0  # of the latest save, which may still be under way
    can_save: bool = True  # False in the middle of an update or of a save
    marked: best.Best | None = None  # this job's best, which best.json names only once its checkpoint is whole

    @cached_property
    def saver(self) -> Saver:
        return Saver(self.output, self.exchange)

    @cached_property
    def meter(self) -> Meter:
        return Meter(self.objective, self.topology, self.config.parallel.zero_stage, peak_flops())

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Only rank 0 writes the record, so the others need not read the files."""
        return resume.identity(self.config, self.dataset) if self.topology.is_rank_zero else {}

    @cached_property
    def rates(self) -> dict[str, Callable[[int], float]]:
        last = self.progress.last_step
        return {name: learning_rates(step.config, step.trained.own_updates(last)) for name, step in self.steps.items()}

    def agreeing_ranks(self, backward: bool) -> Exchange:
        """The ranks that can learn of a pass that failed on one. If it holds collectives, the others wait in them."""
        is_shared = self.topology.sequence.size > 1 or self.config.parallel.zero_stage >= (2 if backward else 3)
        has_helpers = any(step.trained.serves for step in self.steps.values())  # whose inputs need both experts
        changes_experts = has_helpers or (not backward and len(results_of(self.steps)) > 1)
        return ONE_RANK if is_shared or changes_experts else self.exchange

    def run(self) -> int:
        """Train up to the last step. Return the number of the signal that ended the run sooner, or 0."""
        topology, progress = self.topology, self.progress
        validates_first, self.saved_step = progress.step == 0 or progress.unvalidated, progress.step
        with ExitStack() as stack:
            metrics, skipped = None, SkippedClips(self.output, self.exchange)
            with self.exchange.fail_together():
                opened = self.objective.open_loader(self.dataset, self.config.data, self.config.run.seed)
                loader = stack.enter_context(opened)
                skipped.start(progress.step, self.dataset.rejected)
                if topology.is_rank_zero:
                    metrics = Metrics(self.output, progress.step, progress.last_step, validates_first)
                    stack.enter_context(closing(metrics))
                    recovery.forget_previews(self.output, progress.step + (not validates_first))
                    stack.enter_context(tracking(self.config, self.output))
            stop_requests = stack.enter_context(collecting_stop_requests(topology.world.size == 1 and os.isatty(0)))
            stack.enter_context(self.saver)
            if validates_first:
                self.validate(metrics)
            if progress.step >= progress.last_step:
                self.finish_saving()
                return 0
            updates, ahead = tee(islice(self.batcher.updates(progress.cursor), progress.last_step - progress.step))
            own = (micro for update in ahead for micro in update.micro_batches[topology.replica :: topology.replicas])
            loaded = load_in_agreement(loader, own, Exchange(topology.sequence))
            batches = Lookahead(self.objective, loaded, self.config.run.seed, topology.sequence.size > 1)
            try:
                return self.train(updates, stack.enter_context(closing(batches)), metrics, skipped, stop_requests)
            except Exception as error:
                if topology.world.size == 1 or isinstance(error, SharedError):
                    self.save_before_ending(metrics)
                raise

    def train(
        self,
        updates: Iterator[Update],
        batches: Lookahead,
        metrics: Metrics | None,
        skipped: SkippedClips,
        stops: list[int],
    ) -> int:
        settings, topology, progress, saved_at = self.config.run, self.topology, self.progress, time.monotonic()
        if settings.profile and topology.is_rank_zero:
            updates = profiled(updates, progress.last_step - progress.step, self.output / "profile")
        for update in pulse.steps(updates):
            entry = self.train_once(batches, skipped)
            progress.step, progress.cursor, self.can_save = progress.step + 1, update.next, True
            overdue = time.monotonic() - saved_at > 60 * (settings.ckpt_save_minutes or math.inf)
            news = [max(stops, default=0), overdue, len(skipped.pending), self.saver.state]
            heard = self.exchange.numbers([*news, *self.meter.reading()])
            stop, overdue, failures, saving = heard[:, : len(news)].max(0)
            if failures:
                skipped.gather(progress.step)
            stopping = stop and progress.step < progress.last_step
            if metrics:
                metrics.advance(entry.get("loss"), entry["samples_per_s"])
            if self.is_due(settings.log_interval) or "skipped" in entry:
                self.log(metrics, entry | self.meter.figures(heard[:, len(news) :], entry["step_s"]))
            self.saver.hear(State(int(saving)))
            self.limit_skips(entry)
            if saves_on_the_way(self.config, progress, bool(self.validation or self.objective.has_previews)):
                self.saver.reserve(self.steps)  # only after an update, since compiling needs the host's memory too
            if stop or overdue or self.is_due(settings.ckpt_save_steps, settings.ckpt_save_epochs):
                self.save(metrics, is_last=bool(stop))
                saved_at = time.monotonic()
            if self.is_due(self.config.validation.val_steps, self.config.validation.val_epochs) and not stopping:
                self.validate(metrics)
            if stopping:
                name = "Ctrl-C or SIGTERM" if stop == signal.SIGTERM else signal.Signals(int(stop)).name
                log.info("Stopped at step %d by %s. Continue with --resume auto.", progress.step, name)
                return int(stop)
        self.finish_saving()
        return 0

    def is_due(self, interval: int | None, epochs: int | None = None) -> bool:
        return is_due(self.progress.step, self.progress.last_step, self.progress.cursor, interval, epochs)

    def train_once(self, batches: Lookahead, skipped: SkippedClips) -> dict[str, Any]:
        self.meter.start()
        started, waited = time.perf_counter(), 0.0
        names: list[list[str]] = []
        number = self.progress.step + 1
        rates = {name: self.rates[name](step.trained.own_updates(number - 1)) for name, step in self.steps.items()}
        due = {name: step for name, step in self.steps.items() if step.trained.is_due(number)}
        for step in due.values():
            step.take_seat()
        agreeing = self.agreeing_ranks(backward=True)
        with failing_together(agreeing):
            for _ in range(self.config.optimizer.gradient_accumulation_steps):
                prepared = batches.take()
                with failing_together(self.exchange if agreeing is ONE_RANK else ONE_RANK):
                    if isinstance(prepared, Exception):
                        raise prepared
                batch, waited = prepared.batch, waited + prepared.waited
                names.append(list(batch.names))
                skipped.note(batch.failures)
                with naming_the_bucket(batch), self.meter.passing(batch, prepared.inputs):
                    for step in due.values():
                        step.accumulate(step.trained.inputs_for(number, prepared.inputs))
        self.can_save = False
        pulse.note_launch()
        with naming_the_bucket(batch), spent_on("waiting"):  # it begins by summing all ranks' gradients
            outcomes = {name: step.update(rates[name]) for name, step in due.items()}
        entry = averaged(outcomes, self.steps, sum(map(len, names)), self.topology.replicas, self.exchange)
        seconds = time.perf_counter() - started
        logged = next((s.trained.serves or name for name, s in due.items() if s.trained.base), next(iter(rates)))
        entry.update(lr=rates[logged], epoch=batch.micro.epoch, bucket="x".join(map(str, batch.micro.bucket)))
        entry.update(step_s=seconds, data_wait_s=waited, samples_per_s=entry["samples"] / seconds)
        if not all(math.isfinite(outcome.grad_norm) for outcome in outcomes.values()):
            entry.update(skipped=True, clips=suspect_clips(outcomes, names, self.exchange))
            self.progress.skipped_in_a_row += 1
        elif not any(step.was_skipped for step in self.steps.values()):  # one network must not cover for another
            self.progress.skipped_in_a_row = 0
        return entry

    def limit_skips(self, entry: dict[str, Any]) -> None:
        if "skipped" not in entry:
            return
        clips, streak = listing(entry["clips"]), self.progress.skipped_in_a_row
        if self.topology.is_rank_zero:
            log.warning("Skipped step %d, whose gradient is not finite. Clips: %s", self.progress.step, clips)
        if streak >= self.config.optimizer.max_skipped_updates:
            raise SharedError(
                f"The gradient was not finite in {streak} updates in a row, last on {clips}.",
                "Check those clips, lower the learning rate, or try --dtype bf16 or --enable_flash_attention False. "
                "If a frozen VAE computes in fp16, try --vae_dtype bf16.",
            )

    def log(self, metrics: Metrics | None, entry: dict[str, Any], file: str = FILE) -> None:
        with self.exchange.fail_together():
            if metrics:
                metrics.log({"step": self.progress.step, **entry, **device.label()}, file)

    def validate(self, metrics: Metrics | None) -> None:
        """Score and preview the weights that `sample` will take, which are the moving average if there is one."""
        if not (self.validation or self.objective.has_previews):
            return
        agreeing, results = self.agreeing_ranks(backward=False), results_of(self.steps)
        if agreeing.group != self.exchange.group and self.saved_step != self.progress.step:
            self.save(metrics)  # since a rank that fails below cannot tell the others
        folder = recovery.previews_path(self.output, self.progress.step)
        validating = Validating(self.validation, self.objective, results, self.topology, self.exchange, agreeing)
        with doing("Validating"), validating.scored(folder) as scores:
            if scores:
                self.log(metrics, scores, VALIDATION_FILE)
            validating.write_previews(folder)
        if self.validation:
            self.keep_if_best(metrics, best.candidate(self.progress.step, scores, self.validation.digest))

    def keep_if_best(self, metrics: Metrics | None, latest: best.Best) -> None:
        with self.exchange.fail_together():
            competes = self.topology.is_rank_zero and latest.step > 0
            wins = competes and latest.beats(self.marked or best.read_best(self.output))
        if self.topology.is_rank_zero:
            rank = ", the best of any checkpoint" if wins else ""
            log.info("At step %d, %s is %.5g%s.", latest.step, latest.measure, latest.value, rank)
        if not self.exchange.numbers([wins]).any():
            return
        if self.saved_step != latest.step:
            self.save(metrics)
        self.marked = latest
        self.saver.mark(latest, self.config.run.ckpt_max_keep)

    def save_before_ending(self, metrics: Metrics | None) -> None:
        is_new = self.progress.step - self.progress.skipped_in_a_row > self.saved_step
        if self.can_save and is_new and not self.saver.has_failed:
            for step in self.steps.values():
                step.forget_gradients()
            with suppress(UserError):  # it may be the logs that have failed
                if metrics:
                    metrics.flush()
                    metrics.flush_to_disk()
            try:
                self.save(None, is_last=True)
            except UserError as error:  # the first error is the one to end with
                log.warning("Step %d could not be saved before the job ends: %s", self.progress.step, error.message)

    def finish_saving(self) -> None:
        with doing("Saving a checkpoint"):
            self.saver.finish()

    def save(self, metrics: Metrics | None, is_last: bool = False) -> None:
        """Training goes on once the state is copied. The job's last save needs no copy, and is whole on return."""
        self.can_save = False
        with self.exchange.fail_together():
            if metrics:
                metrics.flush()
        record = {
            **self.progress.record(),
            "ranks": self.topology.world.size,
            "batches_per_update": self.topology.replicas * self.config.optimizer.gradient_accumulation_steps,
            "cost_model": self.batcher.cost_model.name,
            **self.identity,
            "companions": self.dataset.companion_digests,
            "config": self.config.model_dump(mode="json"),
            "recipe": self.objective.record(),
            **device.label(),
        }
        has_diverged = self.progress.skipped_in_a_row >= self.config.optimizer.max_skipped_updates
        keep = None if has_diverged else self.config.run.ckpt_max_keep  # such weights must not replace sound ones
        waits = is_last or self.progress.step >= self.progress.last_step
        with doing("Saving a checkpoint"):
            self.saver.save(record, self.steps, keep, waits, metrics.flush_to_disk if metrics else None)
        self.saved_step, self.can_save = self.progress.step, True
