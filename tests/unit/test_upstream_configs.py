"""Keys and values that upstream's Python configs have besides the usual ones."""

import pytest
import yaml

STDIT2 = 'model = dict(type="STDiT2-XL/2", from_pretrained="stdit2")\n'
PIPELINE = """
dataset = dict(type="VideoTextDataset", num_frames=17, image_size=(128, 128))
model = dict(
    type="VideoAutoencoderPipeline",
    from_pretrained={whole!r},
    vae_2d=dict(type="VideoAutoencoderKL", from_pretrained="images", subfolder="vae", local_files_only=True),
    vae_temporal=dict(type="VAE_Temporal_SD", from_pretrained={temporal!r}),
)
"""


@pytest.fixture
def run(script, tmp_path):
    def call(command, text, status=0):
        (tmp_path / "config.py").write_text(text)
        printed = script(command, "--print_config -c", tmp_path / "config.py", status=status)
        flat = {}
        for name, value in (yaml.safe_load(printed.out) or {}).items():
            flat |= value if isinstance(value, dict) else {name: value}
        return flat, printed.err

    return call


def test_keys_that_change_no_result_are_accepted_with_a_word(run):
    settings, said = run(
        "sample",
        STDIT2
        + """image_size = (256, 256)
fps = 24
frame_interval = 3
vae = dict(type="VideoAutoencoderKL", from_pretrained="images", subfolder="vae", cache_dir=None)
text_encoder = dict(type="t5", from_pretrained="t5", cache_dir="/models")
scheduler = dict(type="iddpm", num_sampling_steps=40, noise_schedule="linear")
verbose = 2
""",
    )
    expected = {"image_size": [256, 256], "sampling_steps": 40, "save_fps": 8, "vae_checkpoint": "images/vae"}
    assert expected.items() <= settings.items() and "text_encoder.cache_dir is not needed: HF_HOME" in said


def test_none_in_a_list_stands_for_no_reference(run):
    settings, _ = run("sample", STDIT2 + 'reference_path = ["kite.png", None]\nmask_strategy = ["0", None]')
    assert (settings["reference_path"], settings["mask_strategy"]) == (["kite.png", ""], ["0", ""])


@pytest.mark.parametrize(("whole", "start"), [(None, "images/vae"), ("stage1", "stage1")])
def test_a_vae_pipeline_starts_from_its_whole_weights_or_else_from_the_per_frame_half(run, whole, start):
    settings, _ = run("train", PIPELINE.format(whole=whole, temporal=None))
    assert (settings["family"], settings["pretrained_model_path"]) == ("opensora-vae", start)


def test_discrete_times_are_a_sample_method(run):
    assert run("train", "scheduler = dict(use_discrete_timesteps=True)")[0]["sample_method"] == "discrete-uniform"


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("sample", 'model = dict(space_scale=0.5, type="STDiT-XL/2")', "STDiT 1.0 is not supported"),
        ("train", 'odd = 1\nmodel = dict(type="PixArt-XL/2", time_scale=1)', "PixArt-XL/2 is not supported"),
        (
            "train",
            PIPELINE.format(whole=None, temporal="half"),
            "model.vae_temporal.from_pretrained = 'half' is refused",
        ),
        ("sample", "scheduler = dict(transform_scale=2.0)", "scheduler.transform_scale = 2.0 is refused"),
        ("sample", "end_index = 3", "end_index = 3 is refused"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(run, command, text, message):
    assert message in run(command, text, status=2)[1]
