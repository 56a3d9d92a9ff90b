"""`calibrate`: fits step reuse to a model, and writes the result as configs for `sample`."""

import logging
from pathlib import Path
from typing import Any

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.config.load import Layer, dump, resolve
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.parallel.topology import join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.sampling.calibration import Calibration, best_steps, fit_teacache
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.sampling.requests import given_prompts

log = logging.getLogger(__name__)

FILES = ("teacache.yaml", "computed_steps.yaml")
# These belong to the calibration's own prompts, not to what is sampled afterwards.
_LEFT_OUT: dict[str, Any] = {
    "calibration": True,
    "reuse": True,
    "sampling": {"captions", "prompt_path", "text_embed_folder", "output_path", "num_samples"},
    "conditioning": {"reference_path", "mask_strategy"},
}


@failure_ends_the_job()
def calibrate(config: CalibrateConfig) -> list[Path]:
    given_prompts(config.sampling)
    paths = [Path(config.sampling.output_path, name) for name in FILES]
    if taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists.", "Choose another output_path.")
    device.start(config.runtime)
    verdict = kernel_trial.for_sampling(config)
    topology = join(config.parallel, config.parallel.split_guidance)
    kernel_trial.agree(verdict, topology.world)
    if topology.replicas > 1:
        raise UserError("calibrate does not split prompts among ranks.", "Start one rank, or one sequence group.")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    run = Calibration(open_generator(config, topology), config)
    embeddings, batches = run.embed(run.requests), run.batches(run.requests)
    with run.progress(len(batches), topology.is_rank_zero):
        for batch in batches:
            list(run.videos(batch, embeddings))
    teacache, steps = fit_teacache(run.records, run.count), best_steps(run.records, run.count)
    results: tuple[dict[str, Any], ...] = (
        {"teacache_threshold": teacache.threshold, "teacache_polynomial": teacache.polynomial},
        {"computed_steps": steps},
    )
    given = Layer("The settings", config.model_dump(exclude_unset=True, exclude=_LEFT_OUT))
    for path, result in zip(paths, results, strict=True):
        fitted = Layer("calibrate", {**result, "sampling_steps": run.settings.steps})
        if topology.is_rank_zero:
            write_text(path, dump(resolve(SampleConfig, [given, fitted])))
    log.info("Each of these computes about %d of %d steps. Try both:", run.count, run.settings.steps)
    for path in paths:
        log.info("  mindone-opensora sample -c %s --captions ...", path)
    return paths
