"""Programs for the card, one for each run of this script. Each prints what it found."""

import ctypes
import json
import logging
import math
import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import mindspore as ms
import numpy as np
from mindspore import nn

from mindone_opensora import Pipeline, UserError
from mindone_opensora.backend import card, device, fast_kernels, kernels, standins
from mindone_opensora.backend.graph import Field, Graph, from_array, to_array, to_device
from mindone_opensora.backend.kernels import flash_attention
from mindone_opensora.cli.main import main
from mindone_opensora.commands import doctor
from mindone_opensora.commands.diagnosis import kernel_trial, verdicts
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.config.load import read_layers, resolve_training
from mindone_opensora.config.schema import ParallelConfig, RuntimeConfig
from mindone_opensora.encoders.t5 import PRESETS
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.layers.linear import Linear
from mindone_opensora.modeling import loading
from mindone_opensora.parallel import layout, sharding
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import join
from mindone_opensora.sampling import generator
from mindone_opensora.training.objectives.denoising import Denoising
from tests.distributed.jobs import ROOT, TABLE
from tests.no_zeros import no_zeros
from tests.small_models import ENCODERS, SMALL, write_lora, write_model
from tests.virtual_card.cards import relative_error

TYPES = ("fp32", "bf16", "fp16")


def failure_of(action):
    try:
        action().asnumpy()
    except (RuntimeError, TypeError) as error:
        return str(error)
    return ""


def strictness():
    """It uses nothing of ours."""
    ms.set_device("Ascend")
    fresh = ms.mint.empty((1000,), dtype=ms.float32, device="Ascend").asnumpy()
    x = ms.Tensor(np.ones((1, 4, 2, 16), np.float32))
    return {
        "fresh": bool(np.isnan(fresh).all()),
        "sum": (x + x).asnumpy().sum().item(),
        "lacking": failure_of(lambda: ms.mint.erfinv(x)),
        "fp32": failure_of(lambda: ms.ops.flash_attention_score(x, x, x, 2, input_layout="BSND")),
        "too large": failure_of(lambda: ms.mint.zeros((2**28 + 1,), dtype=ms.float32)),
    }


def _wrong_scale(query, key, value, mask, heads, scale, layout, kept):
    """That of padded heads."""
    return flash_attention.fused_operator(query, key, value, mask, heads, 80**-0.5, layout, kept)


def _in_fp32(query, key, value, mask, heads, scale, layout, kept):
    wide = [tensor.astype(ms.float32) for tensor in (query, key, value)]
    result = flash_attention.fused_operator(wide[0], wide[1], wide[2], mask, heads, scale, layout, kept)
    return result.astype(query.dtype)


class _InvertedMask(ms.nn.Cell):
    def __init__(self, *settings):
        super().__init__()
        self.attend = flash_attention.FlashAttention(*settings)

    def construct(self, query, key, value, keep):
        return self.attend(query, key, value, None if keep is None else 1 - keep.astype(ms.float32))


FAULTS = {
    "none": flash_attention.FlashAttention,
    "scale": lambda *settings: flash_attention.FlashAttention(*settings, _wrong_scale),
    "mask": _InvertedMask,
    "fp32": lambda *settings: flash_attention.FlashAttention(*settings, _in_fp32),
}


def planted_faults():
    device.start(RuntimeConfig())
    fast_kernels.use(True)
    found = {}
    for name, attention in FAULTS.items():
        with patch.object(kernels, "FlashAttention", attention):
            try:
                result = doctor.compare_kernel("attention with a key mask", kernels.select("denoiser", "bf16"))
                found[name] = "passed" if result.passed else f"differs by {result.gap}"
            except RuntimeError as error:
                found[name] = str(error)
    return found


def pipeline_on_a_used_card(run):
    ms.Tensor([1.0]).move_to("Ascend")
    frames = Pipeline.from_pretrained(run, max_device_memory="8GB")("a", num_frames=1, sampling_steps=2)
    try:
        Pipeline.from_pretrained(run, device_target="CPU")
    except UserError as error:
        return {"shape": frames.shape, "device": device.current(), "refusal": str(error)}


def memory_around_validation(cache, output):
    """Bytes that leave the card between the loss of each validation and its end, in a run that trains from a cache."""
    freed, write_previews = [], Denoising.write_previews

    def measured(*arguments):
        before = device.held_memory()
        write_previews(*arguments)
        freed.append(before - device.held_memory())

    shared = ["-c", "opensora-v1-2/tiny", "--csv_path", str(TABLE), "--cache_folder", cache, "--depth", "1"]
    watch = ["--val_csv_path", str(TABLE), "--val_steps", "1", "--val_batches", "1", "--num_eval_timesteps", "1"]
    with patch.object(Denoising, "write_previews", measured):
        status = main(["cache", *shared]) or main(
            ["train", *shared, *watch, "--train_steps=2", "--output_path", output]
        )
    encoder = loading.new_weights(PRESETS["tiny"], 0)
    return {"status": status, "freed": freed, "t5_bytes": 4 * sum(map(math.prod, encoder.shapes.values()))}


def uses_after_offloading():
    """A compiled graph's result before each move of its weight to the host, and the bytes that the move freed."""
    device.start(RuntimeConfig())
    layer = Linear(256, 256, kernels.select("layer", "bf16"), bias=False)
    layer.weight.set_data(to_device(from_array(np.ones((256, 256)), ms.bfloat16)))
    graph, found = Graph(nn.SequentialCell([ToHalf(), layer]), [Field("x", "float32", ("B", 256))]), []
    for _ in range(3):
        total = float(to_array(graph({"x": np.ones((2, 256))})).sum())
        before = device.held_memory()
        device.move_to_host([layer.weight])
        found.append([total, before - device.held_memory()])
    return found


class ToHalf(nn.Cell):
    def construct(self, x):
        return x.astype(ms.bfloat16)


def t5_errors(name):
    """In half precision, against the same encoder in fp32."""
    device.start(RuntimeConfig())
    prompts = ["A red ball rolls over wet sand, at dusk.", "b"]
    encoders = {dtype: TextEncoder(TextConfig(t5_model_name_or_path=name, t5_dtype=dtype), 32) for dtype in TYPES}
    exact, *others = (np.concatenate(encoder.embed(prompts)) for encoder in encoders.values())
    return {dtype: relative_error(values, exact) for dtype, values in zip(TYPES[1:], others, strict=True)}


def trial_of(name):
    layers = read_layers(ROOT / f"configs/{name}.yaml")
    config = resolve_training(layers)
    device.start(config.runtime)
    kernel_trial.agree(verdict := kernel_trial.for_training(config))
    return verdict.reason


def pipelines_with_and_without_fast_kernels(path):
    """Each keeps its own kernels, although both are loaded before either runs."""
    found, run_trial, build = {"card was open": [], "lenient": []}, verdicts.run_trial, loading.build_network

    def watched_trial(*arguments):
        found["card was open"].append(device.card_is_open())
        return run_trial(*arguments)

    def watched_build(architecture, kernel_set, *sequence):
        found["lenient"] += [kernel_set.lenient_attention] * len(sequence)  # which only a denoiser is given
        return build(architecture, kernel_set, *sequence)

    with patch.object(verdicts, "run_trial", watched_trial), patch.object(loading, "build_network", watched_build):
        for pipeline in [Pipeline.from_pretrained(path, fast_kernels=fast) for fast in (True, False)]:
            pipeline("a", num_frames=1, height=32, width=32, sampling_steps=1)
    return found


def fast_kernels_or_not():
    """Which kernels a job gets, and whether a training step with them is near the CPU's."""
    logging.basicConfig()
    trial_of("opensora-v1-2/tiny")
    chosen = kernels.select("denoiser", "bf16")
    return {"lenient": chosen.lenient_attention, "passed": bool(doctor.compare_training_step(chosen).passed)}


def train_in_small_buffers(*arguments):
    """Tiny networks then get buffers of one width, as full-size ones do."""
    with patch.object(sharding, "make_buffers", partial(layout.make_buffers, limit=2**16)), no_zeros():
        return main(list(arguments))


def shortcuts():
    from tests import shortcuts

    device.start(RuntimeConfig())
    kernel_set = kernels.select("denoiser", "bf16")
    return {"sparse": shortcuts.sparse_attention_gaps(kernel_set), "int8": shortcuts.int8_gaps(kernel_set)}


def videos_with_and_without_room(folder):
    """Three videos: with room for the VAE beside the denoiser, and then twice without."""
    model = write_model(stdit3.PRESETS, Path(folder, "model"))
    pipeline, found, videos = Pipeline.from_pretrained(model, **ENCODERS), {"reads": []}, []
    with (
        patch.object(generator.loading, "load_into", wraps=loading.load_into) as loads,
        patch.object(generator, "to_device", wraps=to_device) as uploads,
    ):

        def reads():
            return sum(isinstance(call.args[0], stdit3.STDiT3) for call in loads.call_args_list)

        for has_room in (True, False, False):
            with patch.object(card, "has_room", return_value=has_room):
                videos.append(pipeline("a", **SMALL))
            found["reads"].append(reads())
        found["came back"] = uploads.call_count > 0
        adapted = pipeline("a", **SMALL, lora_path=write_lora(model, Path(folder, "lora"), "proj"))
        found["reads with a new LoRA"] = reads()
    return found | {"equal to the first": [bool((each == videos[0]).all()) for each in (*videos, adapted)]}


def one_slow_rank():
    """The product itself must set the limit, as it must for those who start their ranks by hand."""
    if os.environ["HCCL_EXEC_TIMEOUT"] == "6000":
        del os.environ["HCCL_EXEC_TIMEOUT"]
    device.start(RuntimeConfig())
    exchange = Exchange(join(ParallelConfig()).world)
    exchange.numbers([1])
    time.sleep(5 * exchange.group.rank)
    return {"sum": float(exchange.numbers([1]).sum()), "HCCL_EXEC_TIMEOUT": os.environ["HCCL_EXEC_TIMEOUT"]}


def threads_at_exit():
    """A shell counts them when the C library is about to destroy MindSpore's globals."""
    device.start(RuntimeConfig())
    doctor.compare_compiled_operators()
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.system, ctypes.c_void_p(libc.strdup(b"grep Threads /proc/$PPID/status")), None)
    ctypes.CDLL(standins.LIBRARY).aclrtLaunchCallback(libc.getpid, None)  # so that one thread's wait begins just now


if __name__ == "__main__":
    print("\nfound", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
