"""Times `bench`'s CPU steps beside the same steps in PyTorch, and a tiny step beside two busy processes.

python tools/bench_steps.py [narrow] [wide]
python tools/bench_steps.py busy [all]

`busy` takes one thread, as the tiny configs do, or all cores. It needs the `bench` extra.
"""

import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable

os.environ.setdefault("GLOG_v", "3")

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindone_opensora.backend import cpu, device
from mindone_opensora.commands.bench import WORKLOADS, Workload, compiled_update
from mindone_opensora.commands.rates import matrix_rates, seconds_of
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.schema import RuntimeConfig

ROUNDS, STEPS = 3, 3
TINY = Workload(
    "CPU", BatchShape(4, 17, 64, 64), {"depth": 2, "hidden_size": 64, "num_heads": 2, "model_max_length": 32}, 1, 12
)


class Block(nn.Module):
    """STDiT3's block in PyTorch's usual operators. Like ours, it chooses each frame's modulation once."""

    def __init__(self, width: int, heads: int, temporal: bool) -> None:
        super().__init__()
        self.heads, self.temporal, self.table = heads, temporal, nn.Parameter(torch.randn(6, width) * width**-0.5)
        self.qkv, self.query, self.kv = (nn.Linear(width, count * width) for count in (3, 1, 2))
        self.norms = nn.ModuleList(nn.RMSNorm(width // heads, 1e-6) for _ in range(2))
        self.outputs = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, rows: Tensor, text: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (rows + self.table).chunk(6, 1)
        inner = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        query, key, value = map(self.by_head, self.qkv(inner.transpose(0, 1) if self.temporal else inner).chunk(3, 2))
        query, key = self.norms[0](query), self.norms[1](key)
        if self.temporal:
            pairs = (torch.view_as_complex(each.unflatten(3, (-1, 2)).contiguous()) for each in (query, key))
            query, key = (torch.view_as_real(each * turns).flatten(3) for each in pairs)
        mixed = self.outputs[0](functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        x = x + gate * (mixed.transpose(0, 1) if self.temporal else mixed)
        parts = self.query(x).flatten(0, 1)[None], *self.kv(text).chunk(2, 2)
        mixed = functional.scaled_dot_product_attention(*map(self.by_head, parts))
        x = x + self.outputs[1](mixed.transpose(1, 2).reshape(x.shape))
        return x + mlp_gate * self.mlp(functional.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)


class Denoiser(nn.Module):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.patches, self.final = nn.Linear(16, width), nn.Linear(width, 32)
        self.times = nn.ModuleList(
            nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(2)
        )
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.text = nn.Sequential(nn.Linear(4096, width), nn.GELU("tanh"), nn.Linear(width, width)).requires_grad_(
            False
        )
        self.blocks = nn.ModuleList(Block(width, heads, bool(index % 2)) for index in range(2 * depth))

    def forward(self, patches: Tensor, features: Tensor, text: Tensor, turns: Tensor) -> Tensor:
        condition = self.times[0](features) + self.times[1](features)
        x, rows, text = self.patches(patches), self.modulation(condition).unflatten(1, (6, -1)), self.text(text)
        for block in self.blocks:
            x = block(x, rows, text, turns)
        return self.final(functional.layer_norm(x, x.shape[-1:]) * (1 + condition[:, None]) + condition[:, None])


def in_pytorch(workload: Workload, sizes) -> Callable[[], None]:
    """The same update on the real text tokens alone: gradients, clipping, AdamW and the moving average."""
    network = Denoiser(sizes.hidden_size, sizes.depth, sizes.num_heads)
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer, averages = (
        torch.optim.AdamW(learning, 1e-5, weight_decay=0),
        [each.detach().clone() for each in learning],
    )
    frames, sites, pairs = 5, math.prod(workload.shape[2:]) // 256, sizes.hidden_size // sizes.num_heads // 2
    turns = torch.polar(torch.ones(frames, pairs), torch.rand(frames, pairs))
    features, text = torch.randn(frames, 256), torch.randn(1, workload.text_tokens, 4096)

    def update() -> None:
        noise = torch.randn(frames, sites, 16)
        functional.mse_loss(network(noise, features, text, turns)[..., :16], noise).backward()
        nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average, parameter in zip(averages, learning, strict=True):
                average.lerp_(parameter, 0.01)

    update()
    return update


def median_seconds(update: Callable[[], None], steps: int) -> float:
    return statistics.median(seconds_of(update) for _ in range(steps))


def compare(name: str) -> None:
    """The two take turns, and each one's best round counts."""
    workload = WORKLOADS[name]
    ours = compiled_update(workload)
    theirs = in_pytorch(workload, ours.objective.model.architecture)
    rounds = [(median_seconds(ours.update, STEPS), median_seconds(theirs, STEPS)) for _ in range(ROUNDS)]
    (own, peer), gflops = map(min, zip(*rounds, strict=True)), max(matrix_rates()) / 1e9
    shares = " and ".join(f"{workload.nominal_gflop / seconds / gflops:.0%}" for seconds in (own, peer))
    print(f"{name}: {own:.2f} s, against {peer:.2f} s on PyTorch ({own / peer:.2f}x); {shares} of {gflops:.0f} GFLOP/s")


def beside_busy_processes() -> None:
    update = compiled_update(TINY).update
    alone, ratios = median_seconds(update, 11), []
    for _ in range(3):
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
        try:
            ratios.append(median_seconds(update, 11) / alone)
        finally:
            for other in others:
                other.kill()
                other.wait()
    print(
        f"busy: {alone:.3f} s alone; beside two busy processes, {', '.join(f'{r:.1f}' for r in ratios)} times as long"
    )


if __name__ == "__main__":
    if sys.argv[1:] in (["busy"], ["busy", "all"]):
        device.start(RuntimeConfig(device_target="CPU", cpu_threads=None if sys.argv[2:] else 1))
        beside_busy_processes()
    elif set(sys.argv[1:]) <= {"narrow", "wide"}:
        cpu.favour_products()
        device.start(RuntimeConfig(device_target="CPU"))
        for name in sys.argv[1:] or ["narrow", "wide"]:
            compare(name)
    else:
        sys.exit(__doc__)
