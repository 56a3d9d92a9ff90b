"""The CausalVAE's objective in the real step and loop, with its weights read from files as a user's would be."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindone_opensora.backend.graph import to_array
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.families.causal_vae.objective import CausalVaeReconstruction
from mindone_opensora.families.causal_vae.options import CausalVaeConfig
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Topology
from mindone_opensora.training.agreement import SkippedClips
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.lookahead import Lookahead
from mindone_opensora.training.loop import Trainer
from mindone_opensora.training.schedule import Progress
from tests.parity.causal_networks import cases, lpips_weights, part, write_lpips
from tests.parity.networks import formula_weights
from tests.reference_cases import assert_close, assert_near

pytestmark = [pytest.mark.usefixtures("graph_mode"), pytest.mark.slow]
_built = {}
_RENAMED = {"kl_weight": "kl_loss_weight", "perceptual_weight": "perceptual_loss_weight"}


class FedReconstruction(CausalVaeReconstruction):
    """Takes its clips, its noise and its discriminator from a case."""

    def build(self, *arguments):
        networks = super().build(*arguments)
        opponent, start = networks.trained["discriminator"], formula_weights(part(self.case, "discriminator"))
        assert start.shapes == opponent.start.shapes
        return networks._replace(trained=networks.trained | {"discriminator": opponent._replace(start=start)})

    def prepare(self, batch, rng):
        data = self.case.tensors
        return {"video": data["in.video"][self.clips], "noise": data["in.posterior_noise"][self.clips]}


def trainer_of(case, folder, changes_weights=False):
    """Cases that differ only in the optimizer and the schedule share their compiled graphs."""
    settings, weights = case["config"], formula_weights(part(case, "vae"))
    save_file({name: weights.read(name) for name in weights.shapes}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings["vae"]))
    options = {_RENAMED.get(name, name): value for name, value in settings["loss"].items()}
    options |= {"disc_channels": settings["discriminator"]["ndf"], "ema_decay": settings.get("ema_decay", 0.9)}
    options["ema_warmup"] = False  # upstream's average has none
    key = json.dumps([options | {"disc_start": 0}, settings["vae"], case["manifest"], case["weight_seed"]])
    options |= {
        "pretrained_model_path": str(folder),
        "vgg_checkpoint": write_lpips(folder / "vgg", lpips_weights(case)),
    }
    config = resolve(CausalVaeConfig, [Layer("", options | {"dynamic_shapes": True, "max_grad_norm": None})])
    if key not in _built:
        objective = FedReconstruction(config)
        objective.case = case
        _built[key] = objective, build_steps(config, objective, [shape_of(case)], Topology(), None)
    objective, steps = _built.pop(key) if changes_weights else _built[key]
    objective.config, objective.case, objective.clips = config, case, slice(None)
    return Trainer(
        config=config,
        output=folder,
        objective=objective,
        steps=steps,
        dataset=None,
        batcher=None,
        validation=None,
        topology=Topology(),
        exchange=Exchange(ALONE),
        progress=Progress(0),
    )


def shape_of(case):
    samples, _, *size = case.tensors["in.video"].shape
    return BatchShape(samples, *size)


def under(prefix, case):
    return {name.removeprefix(prefix): value for name, value in case.tensors.items() if name.startswith(prefix)}


def loss_and_gradients(step, inputs):
    loss, details, *vectors = map(to_array, step._gradients({**inputs, "loss_scale": np.ones(())}))
    buckets = zip(step.sharding.buffers, vectors, strict=True)
    gradients = {piece.name: vector[piece.place] for bucket, vector in buckets for piece in bucket.pieces(0)}
    norm = np.sqrt(sum(np.square(vector, dtype=np.float64).sum() for vector in vectors))
    return {"loss": loss, "grad_norm": norm, **dict(zip(step.trained.details, details, strict=True))}, gradients


@cases("loss")
def test_both_losses(case, tmp_path):
    trainer, number = trainer_of(case, tmp_path), case["config"]["global_step"]
    inputs, steps = trainer.objective.prepare(None, None), trainer.steps
    factor = steps["vae"].trained.inputs_for(number, {})
    values, gradients = loss_and_gradients(steps["vae"], inputs | factor)
    values |= {"total_loss": values.pop("loss"), "logvar": trainer.config.loss.logvar_init, **factor}
    for name, expected in under("out.generator.", case).items():
        assert_close([float(values[name])], expected, 1e-2 if name == "grad_norm" else 1e-3, name=name)
    for name, expected in under("grad.generator.", case).items():
        assert_near(gradients[name], expected, 1e-2, name)

    # Upstream multiplies this loss by 0 until it starts. Ours does not run until then.
    values, gradients = loss_and_gradients(steps["discriminator"], inputs)
    runs = any(steps["discriminator"].trained.is_due(step) for step in (number, number - 1))
    values |= {"disc_loss": values.pop("loss") * runs, "grad_norm": values["grad_norm"] * runs}
    for name, expected in under("out.discriminator.", case).items():
        assert_close([float(values[name])], expected, 1e-2 if name == "grad_norm" else 1e-3, name=name)
    for name, expected in under("grad.discriminator.", case).items():
        assert_near(gradients[name] * runs, expected, 1e-2, name)


@cases("train_steps")
def test_the_loop(case, tmp_path):
    trainer, updated, losses = trainer_of(case, tmp_path, changes_weights=True), [], []
    trainer.rates = dict.fromkeys(trainer.steps, lambda _: case["config"]["lr"])
    batch = trainer.objective.blank_batch(shape_of(case)._replace(samples=1), False)
    for trainer.progress.step in range(len(case["updated"])):
        trainer.objective.clips = slice(trainer.progress.step, trainer.progress.step + 1)
        entry = trainer.train_once(
            Lookahead(trainer.objective, iter([batch]), trainer.config.run.seed),
            SkippedClips(tmp_path, Exchange(ALONE)),
        )
        assert ("loss" in entry) != ("discriminator_loss" in entry)
        updated.append("generator" if "loss" in entry else "discriminator")
        losses.append(entry.get("loss", entry.get("discriminator_loss")))
    assert updated == case["updated"]
    for step, loss in enumerate(losses):
        assert_close([loss], case.tensors["out.losses"][step : step + 1], 2e-3, name=f"loss {step}")
    holders = {"vae": ("vae", "weights"), "ema": ("vae", "ema"), "discriminator": ("discriminator", "weights")}
    for holder, (network, slot) in holders.items():
        step = trainer.steps[network]
        final = {piece.name: read for piece, read in step.pieces(slot)}
        changes = under(f"out.change.{holder}.", case)
        assert changes
        for name, expected in changes.items():
            assert_near(final[name]() - step.trained.start.read(name).reshape(-1), expected, 5e-2, name)
