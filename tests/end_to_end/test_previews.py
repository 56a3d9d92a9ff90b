"""A preview that starts from an image is the video that `sample` makes from the same checkpoint and seed."""

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import read_clip
from tests.made_clips import write_table
from tests.no_zeros import no_zeros

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "model",
    [
        "cogvideox/tiny-i2v --train_resolution 9x32x48 --transform_name stretch",
        # With `sample`'s frames in a call, since their number changes the VAE's rounding.
        "opensora-v1-2/tiny --depth 1 --num_frames 9 --image_size 32 48 --vae_micro_batch_size 4",
    ],
    ids=["cogvideox", "opensora"],
)
def test_an_image_of_other_proportions_gives_the_same_video(model, script, tmp_path):
    image, run = tmp_path / "portrait.png", tmp_path / "run"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (12, 6, 3), np.uint8)).resize((48, 96)).save(image)
    settings = f"-c {model} --seed 7 --train_steps 1 --use_ema False --preview_prompts a --preview_steps 2"
    training = ("--csv_path", write_table(tmp_path, [20]), "--preview_images", image, "--output_path", run)
    sampling = ("--ckpt_path", run, "--reference_path", image, "--output_path", tmp_path / "out")
    with no_zeros():  # in both commands, since each draws the encoders
        script("train", settings, *training)
        script("sample", "--captions a --seed 7 --sampling_steps 2", *sampling)
    preview = read_clip(max(run.glob("previews/*/000.mp4")))
    assert preview.shape == (9, 32, 48, 3) and preview.std() > 1
    assert np.array_equal(preview, read_clip(tmp_path / "out/000-a.mp4"))
