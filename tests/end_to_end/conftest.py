"""One small model whose graphs serve many tests."""

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import Pipeline
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.sampling.generation import Generation
from tests.made_clips import write_video
from tests.small_models import ENCODERS, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(stdit3.PRESETS, tmp_path_factory.mktemp("model"), sampling_defaults=ENCODERS)


@pytest.fixture(scope="session")
def pipe(model):
    return Pipeline.from_pretrained(model, dynamic_shapes=True, keep_text_encoder=True)


@pytest.fixture
def command(script, model, pipe, monkeypatch, tmp_path):
    """`sample` on the pipeline's networks, whose graphs are compiled already."""
    monkeypatch.setattr("mindone_opensora.commands.sample.open_generator", lambda *_: pipe._generator)
    line = "--num_frames 9 --image_size 16 24 --sampling_steps 4 --ckpt_path"
    return lambda *more, status=0: script(
        "sample", line, model, "--output_path", tmp_path / "out", *more, status=status
    )


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("media"), np.random.default_rng(0)
    Image.fromarray(rng.integers(0, 255, (40, 50, 3), np.uint8)).save(folder / "still.png")
    write_video(folder / "clip.mkv", rng.integers(0, 255, (9, 16, 24, 3), np.uint8), "ffv1", pix_fmt="bgr0")
    return folder


@pytest.fixture
def denoised(monkeypatch):
    """The latents of every clip that is made."""
    seen, denoise = [], Generation.denoise
    monkeypatch.setattr(Generation, "denoise", lambda *given: seen.append(denoise(*given)) or seen[-1])
    return seen
