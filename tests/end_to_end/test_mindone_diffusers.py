"""mindone.diffusers loads what `convert` exports, and computes from it what we do."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore import Tensor
from safetensors.numpy import load_file

from mindone_opensora import load_model
from tests.environments import OLDER_LIBRARIES, overlay
from tests.made_clips import write_table
from tests.reference_cases import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.long]
RUN = Path(__file__).parents[1] / "releases/485f155/runs/cogvideox"
MINDONE = ("mindone==0.5.0", "omegaconf==2.3.*", "antlr4-python3-runtime==4.9.*")

# In a process of its own, since mindone expects MindSpore's default mode and ours is the graph mode.
USER = """
import mindspore as ms, numpy as np
from mindspore import mint, ops
from mindone.diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

# mindone calls these in forms for which only Ascend has kernels.
mint.arange = ops.arange
mint.stack = lambda tensors, dim=0: ops.stack(tensors, dim)
mint.nn.functional.gelu = ops.gelu
ops.layer_norm = lambda x, shape, weight, bias, eps: ops.LayerNorm(-1, -1, eps)(x, weight, bias)[0]

model, report = CogVideoXTransformer3DModel.from_pretrained("model", output_loading_info=True)
assert not any(report.values()), report
np.savez("weights", **{name: weight.asnumpy() for name, weight in model.parameters_and_names()})
*inputs, rotation = map(ms.Tensor, np.load("inputs.npz").values())
np.save("plain", model(*inputs, image_rotary_emb=tuple(rotation))[0].asnumpy())
pipeline = CogVideoXPipeline(tokenizer=None, text_encoder=None, vae=None, transformer=model, scheduler=None)
pipeline.load_lora_weights("lora")
np.save("adapted", model(*inputs, image_rotary_emb=tuple(rotation))[0].asnumpy())
"""


def test_a_transformer_and_its_lora(tmp_path, script, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script("convert", "", RUN, "model")
    # Alpha differs from the rank, so a loader that misses it gives another output.
    adapters = "--training_type lora --rank 4 --lora_alpha 12 --start_learning_rate 0.05 --pretrained_model_path model"
    brief = "--train_steps 2 --compile_cache False --output_path tuned"
    script("train", f"-c cogvideox/tiny-t2v {adapters} {brief} --csv_path", write_table(tmp_path, [20]))
    script("convert", "tuned lora")

    plain, adapted, rng = load_model(RUN), load_model("tuned"), np.random.default_rng(0)
    latents, text = (rng.standard_normal(shape, np.float32) for shape in ((1, 2, 4, 2, 4), (1, 8, 64)))
    inputs = [latents, text, np.array([400]), plain.config.tables(2, 2, 4)["rotation"]]
    np.savez("inputs", *inputs)
    variables = os.environ | {"PYTHONPATH": f"{overlay(*MINDONE)}{os.pathsep}{overlay(*OLDER_LIBRARIES)}"}
    done = subprocess.run([sys.executable, "-c", USER], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    np.testing.assert_equal(dict(np.load("weights.npz")), load_file("model/diffusion_pytorch_model.safetensors"))
    assert_close(np.load("plain.npy"), plain(*map(Tensor, inputs)).asnumpy())
    assert_close(np.load("adapted.npy"), adapted(*map(Tensor, inputs)).asnumpy())
    assert np.abs(np.load("adapted.npy") - np.load("plain.npy")).max() > 0.01 * np.abs(np.load("plain.npy")).max()
