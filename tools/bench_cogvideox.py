"""CogVideoX's training step on the CPU beside diffusers'. Needs the `bench` extra."""

import os
import time

import numpy as np

os.environ.setdefault("GLOG_v", "3")


from mindone_opensora.backend import cpu, device
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.objectives.objective import open_objective

ROUNDS = 5


def step() -> None:
    """One block of the 2b model on 9 frames of 256 x 256, with clipping and AdamW; the best of alternating rounds."""
    import diffusers
    import torch

    cpu.favour_products()
    small = {"transformer": {"num_layers": 1}, "train_resolution": "9x256x256", "use_recompute": False, "dtype": "fp32"}
    config = sizes_only("cogvideox/2b-sft", zero_stage=0, **small)
    device.start(config.runtime)
    objective, shape = open_objective(config), config.data.batch_shapes()[0][1][0]
    (ours,) = build_steps(config, objective, [shape], Topology(), None).values()
    inputs = objective.prepare(objective.blank_batch(shape, with_vae=False), np.random.default_rng(0))
    described = loading.describe_architecture(objective.model.architecture)
    theirs = diffusers.CogVideoXTransformer3DModel.from_config(described)
    start = ours.trained.start
    theirs.load_state_dict({name: torch.from_numpy(start.read(name)) for name in start.shapes})
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-5, fused=True)
    clean, noise = (torch.from_numpy(inputs[name]).transpose(1, 2) for name in ("latents", "noise"))
    left = float(objective.model.scheduler.alphas[inputs["timestep"][0]])

    def our_step() -> float:
        ours.accumulate(inputs)
        return ours.update(1e-5).losses[0]

    def their_step() -> float:
        noisy = left**0.5 * clean + (1 - left) ** 0.5 * noise
        velocity = theirs(noisy, torch.from_numpy(inputs["text"]), torch.from_numpy(inputs["timestep"])).sample
        loss = (left**0.5 * noisy - (1 - left) ** 0.5 * velocity - clean).square().mean() / (1 - left)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        optimizer.step()
        return loss.item()

    print(f"First losses: {our_step():.5f} and {their_step():.5f}")
    seconds = np.empty((ROUNDS, 2))
    for row, column in np.ndindex(seconds.shape):
        started = time.perf_counter()
        (our_step, their_step)[column]()
        seconds[row, column] = time.perf_counter() - started
    print("{:.2f} s, against {:.2f} s for diffusers".format(*seconds.min(0)))


if __name__ == "__main__":
    step()
