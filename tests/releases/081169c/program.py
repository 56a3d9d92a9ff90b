"""A user's program, which needs only the public Python API: python program.py RUN CLIP RESULTS.npz"""

import sys

import mindspore as ms
import numpy as np

import mindone_opensora
from mindone_opensora import Pipeline, UserError, read_clip

run, clip, results = sys.argv[1:]
pipe = Pipeline.from_pretrained(run, keep_text_encoder=True, device_target="CPU", use_ema=False)
options = {"num_frames": 5, "height": 16, "width": 32, "num_inference_steps": 3, "progress_bar": False}
video = pipe("a red corner", seed=1, guidance_scale=3, **options)
videos = pipe(["a", "b"], reference_path=[clip, clip], **options)
try:
    pipe("a", dtype="bf16")
    refusal = ""
except UserError as error:
    refusal = error.message

rng = np.random.default_rng(0)
x, y = (ms.Tensor(rng.standard_normal(shape, np.float32)) for shape in ((1, 4, 2, 4, 4), (1, 1, 3, 64)))
sizes = {name: ms.Tensor([value], ms.float32) for name, value in (("fps", 24), ("height", 32), ("width", 32))}
model = mindone_opensora.load_model(run, dtype="fp32", ema=True)
prediction = model(x, ms.Tensor([500.0]), y, mask=ms.Tensor([[True, True, False]]), **sizes).asnumpy()
np.savez_compressed(
    results, video=video, videos=videos, clip=read_clip(clip)[:2], prediction=prediction, refused=bool(refusal)
)
