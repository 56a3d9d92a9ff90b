"""`train`: joins the ranks, claims the folder, builds the run and starts its loop."""

from pathlib import Path

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.stored import as_it_began
from mindone_opensora.data.cache.tables import with_recorded_table
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.training import recovery, resume
from mindone_opensora.training.build import build_trainer, costliest_in_use, outline_run
from mindone_opensora.training.trackers import require_trackers
from mindone_opensora.training.trial import try_shape


@failure_ends_the_job()
def train(config: TrainConfig) -> int:
    """Return the number of the signal that stopped the run early, or 0."""
    config = with_recorded_table(config)
    config.check_complete()
    require_trackers(config.run)
    output = Path(str(config.run.output_path))
    device.start(config.runtime)
    verdict = kernel_trial.for_training(config)
    topology = join(config.parallel)
    kernel_trial.agree(verdict, topology.world)
    exchange = Exchange(topology.world)
    with resume.claim(output, exchange):
        with topology.log_on_rank_zero():
            found = resume.find_start(config.run.resume, output, exchange)
            config = as_it_began(config, found.record["config"]) if found else config
            unvalidated = recovery.lacks_validation(config, found, output, exchange)
            with exchange.fail_together():
                outline = outline_run(config, found, topology, unvalidated)
            with exchange.fail_together():
                trainer = build_trainer(config, outline, found, topology, exchange) if outline else None
        digests = exchange.texts(trainer.dataset.digest if trainer else "")
        if mismatched_ranks := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise UserError(
                f"Rank {mismatched_ranks[0]} found other clips or captions than rank 0.",
                "Check that every node reads the same table and files; `scan` shows what a node sees.",
            )
        if trainer and device.current() == "Ascend" and (shape := costliest_in_use(trainer)):
            batches = config.optimizer.gradient_accumulation_steps
            with topology.log_on_rank_zero():
                try_shape(trainer.objective, trainer.steps, shape, batches, trainer.progress.last_step)
        recovery.finish_marking_and_pruning(found, output, exchange)
        return trainer.run() if trainer else 0
