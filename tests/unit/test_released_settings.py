"""Released weights get the settings that they need, however they are named."""

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.cli.legacy.scripts import read_request
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.model import Wan
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.families.wan.transformer import WanConfig
from mindone_opensora.modeling import loading
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.sampling.settings import Defaults
from tests.small_models import ENCODERS, write_model

SMALL = ENCODERS | {"image_size": [16, 16], "num_frames": "1"}


def texts_of(config):
    return Generation(open_generator(config), config).requests[0].texts


def config_of(path, **options):
    return resolve(SampleConfig, [Layer("The test", SMALL | {"ckpt_path": str(path)} | options)])


def test_open_soras_own_weights_get_their_score_in_any_container(tmp_path, script):
    folder = write_model(stdit3.PRESETS, tmp_path / "downloaded")
    script("convert", "", folder, tmp_path / "converted.ckpt")
    for path in (folder, tmp_path / "converted.ckpt"):
        assert texts_of(config_of(path, captions=["A kite."])) == ("A kite. aesthetic score: 6.5.",)
    assert texts_of(config_of(folder, captions=["A kite."], aes=None)) == ("A kite.",)
    assert texts_of(config_of(folder, captions=["A kite."], aes=5)) == ("A kite. aesthetic score: 5.0.",)
    assert "aes" not in script("sample", "--print_config").out


def test_a_run_a_stored_embedding_and_the_old_script_get_none(tmp_path):
    run = write_model(stdit3.PRESETS, tmp_path / "run", sampling_defaults=ENCODERS)
    assert texts_of(config_of(run, captions=["A kite."])) == ("A kite.",)
    folder = write_model(stdit3.PRESETS, tmp_path / "downloaded")
    np.savez(tmp_path / "kite.npz", text_emb=np.ones((8, 64), np.float32), mask=np.ones(8, np.uint8))
    assert texts_of(config_of(folder, text_embed_folder=str(tmp_path))) == (tmp_path / "kite.npz",)
    old = read_request("scripts/inference.py", ["--model_version", "v1.2", "--captions", "A kite."]).config
    assert open_generator(config_of(folder)).defaults.under(old).sampling.aes is None


@pytest.mark.parametrize(
    ("path", "shift"),
    [
        ("models/wan2.1_i2v_720p_14B_fp16.safetensors", 5),
        ("/hub/models--Wan-AI--Wan2.1-I2V-14B-720P-Diffusers/snapshots/0a1b/transformer", 5),
        ("720p-tests/wan2.1-i2v-14b-480p-Q8_0.gguf", 3),
    ],
)
def test_wans_720p_model_is_known_outside_its_pipeline(path, shift):
    architecture = loading.parse_architecture(WanConfig, releases.TRANSFORMER_WITH_CLIP, "It")
    assert Defaults(Wan, architecture, Layer(path, {})).under(SampleConfig()).sampling.flow_shift == shift


def test_wans_default_size_has_the_proportions_of_the_first_frame(tmp_path):
    architecture = loading.parse_architecture(WanConfig, releases.TRANSFORMER_WITH_CLIP, "It")
    defaults = Defaults(Wan, architecture, Layer("It", {}))

    def size_for(*shapes, **options):
        paths = [str(tmp_path / f"{height}x{width}.png") for height, width in shapes]
        for path, shape in zip(paths, shapes, strict=True):
            Image.new("RGB", shape[::-1]).save(path)
        config = resolve(SampleConfig, [Layer("The test", {"reference_path": paths} | options)])
        return defaults.under(config).video.image_size

    assert size_for((60, 104), (120, 208)) == (480, 832)
    assert (size_for((104, 60)), size_for((50, 50))) == ((832, 480), (640, 640))
    assert size_for((104, 60), (50, 50), image_size=[64, 96]) == (64, 96)
    with pytest.raises(UserError, match="different proportions"):
        size_for((104, 60), (50, 50))


def test_a_scheduler_of_another_class_keeps_its_shift(tmp_path):
    write_json(tmp_path / "scheduler/scheduler_config.json", {"_class_name": "FlowMatchLCMScheduler", "shift": 8})
    assert Folder(str(tmp_path)).solver()["flow_shift"] == 8
