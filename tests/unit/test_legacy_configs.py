"""Old flags, flat YAML and upstream's Python configs resolve to what they meant."""

from pathlib import Path

import pytest
import yaml

from mindone_opensora.cli.legacy.scripts import SCRIPTS
from tests.old_options import ROOT

TRAIN, SAMPLE, VAE = "scripts/train.py", "scripts/inference.py", "scripts/train_vae.py"
FILES = {
    "train.yaml": """
model_version: v1.2
vae_type: OpenSora-VAE-v1.2
optim: adamw_re
optim_eps: 1e-15
start_learning_rate: 3.e-4
clip_grad: True
max_grad_norm: 0.5
ckpt_save_interval: &often 7
val_interval: *often
val_csv_path:
pretrained_model_path: ""
log_level: logging.INFO
bucket_config:
  "256": { 1: [ 0.5, 4 ], 51: [ [ 1.0, 0.25 ], 2 ], 102: [ 0.0, 0 ] }
""",
    "sample.yaml": """
model_version: v1.2
sampling: rflow
resolution: 360p
aspect_ratio: 9:16
num_frames: 4s
condition_frame_length: 17
reference_path: [""]
captions:
  - "A kite."
""",
    "vae.yaml": "model_type: OpenSoraVAE_V1_2\nuse_z_rec_loss: True\nperceptual_loss_weight: 0.2\nimage_size: 128\n",
    "mixed.yaml": "model_version: v1.2\nckpt_save_epochs: 3\nseed:\nclip_grad:\n",
    "shared.yaml": "epochs: 3\n",
    "today.yaml": "preset: tiny\nepochs: 3\n",
    "upstream.py": """
width = 4
dataset = dict(type="VariableVideoTextDataset", data_path=None, frame_interval=2, image_size=(None, None))
bucket_config = {"144p": {1: (1.0, 8 * width), 32: (0.0, None)}}
mask_ratios = {"mask_no": 0.5, "mask_image_head": 0.5}
grad_checkpoint = True
plugin = "zero2"
sp_size = 2
model = dict(type="STDiT2-XL/2", from_pretrained=None, qk_norm=True, qk_norm_legacy=False)
text_encoder = dict(type="t5", from_pretrained="t5", model_max_length=77)
scheduler = dict(type="iddpm", timestep_respacing="")
batch_size = None
lr = 3e-5
""",
    "upstream_sample.py": """
resolution = "240p"
fps = 24
frame_interval = 2
condition_frame_length = 5
model = dict(type="STDiT3-XL/2", from_pretrained="weights")
scheduler = dict(type="rflow", use_timestep_transform=True, num_sampling_steps=9, cfg_scale=4.0)
""",
    "smaller.yaml": "base: upstream.py\nmodel:\n  preset: tiny\n",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("tiny.yaml").write_text((ROOT / "configs/opensora-v1-2/tiny.yaml").read_text())


@pytest.fixture
def settings(script):
    def resolved(name, line):
        printed = yaml.safe_load(script(name, f"{line} --print_config").out)
        sections = [value if isinstance(value, dict) else {key: value} for key, value in printed.items()]
        return {key: value for section in sections for key, value in section.items()}

    return resolved


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        (TRAIN, "--model_version v1.2", {"seed": 3407, "warmup_steps": 1000, "use_ema": False, "ema_decay": 0.9999}),
        (TRAIN, "--model_version v1.2", {"max_grad_norm": None, "ckpt_save_steps": None, "ckpt_save_epochs": 1}),
        (TRAIN, "--model_version v1.1", {"family": "opensora-v1-1", "vae_checkpoint": "stabilityai/sd-vae-ft-ema"}),
        (TRAIN, "--family opensora-v1-2", {"dtype": "fp16", "sample_method": "uniform", "model_max_length": 120}),
        (TRAIN, "-c train.yaml", {"optim_eps": 1e-15, "start_learning_rate": 3e-4, "max_grad_norm": 0.5}),
        (TRAIN, "-c train.yaml", {"ckpt_save_epochs": 7, "val_epochs": None, "pretrained_model_path": None}),
        (TRAIN, "-c train.yaml --clip_grad=false --use_ema TRUE", {"max_grad_norm": None, "use_ema": True}),
        (TRAIN, "--conf=train.yaml --warm 3 --start_l=1e-2", {"warmup_steps": 3, "start_learning_rate": 0.01}),
        (TRAIN, "-c train.yaml --ckpt_save_steps 9", {"ckpt_save_steps": 9, "ckpt_save_epochs": None}),
        (TRAIN, "-c train.yaml --step_mode True", {"ckpt_save_steps": 7, "ckpt_save_epochs": None}),
        (TRAIN, "-c train.yaml --train_steps -1 --decay_steps 0", {"train_steps": None, "decay_steps": None}),
        (TRAIN, "-c train.yaml --validate True --val_csv_path v", {"val_epochs": 7, "val_csv_path": "v"}),
        (TRAIN, "-c train.yaml --val_csv_path v", {"val_csv_path": None}),
        (TRAIN, "-c train.yaml --resolution 720p --aspect_ratio 9:16", {"image_size": [720, 1280]}),
        (TRAIN, "-c train.yaml --image_size 64", {"image_size": [64, 64], "drop_remainder": True}),
        (TRAIN, "-c train.yaml --sequence_parallel_shards 4", {"sequence_parallel_shards": 1}),
        (TRAIN, "-c train.yaml --enable_seq True --sequence_parallel_shards 4", {"sequence_parallel_shards": 4}),
        (TRAIN, "-c train.yaml --parallel_mode optim --debug True", {"zero_stage": 1, "mode": 1}),
        (TRAIN, "-c train.yaml --global_bf16 True --jit_level O2", {"vae_dtype": "bf16", "jit_level": "O1"}),
        (TRAIN, "-c train.yaml --resume False --preset tiny", {"resume": None, "preset": "tiny"}),
        (TRAIN, "-c tiny.yaml --use_recompute=True", {"use_recompute": True, "seed": 42, "max_grad_norm": 1.0}),
        (TRAIN, "-c tiny.yaml --max_grad_norm 3 --val_csv_path v", {"max_grad_norm": 3, "val_csv_path": "v"}),
        (TRAIN, "-c tiny.yaml --max_grad_norm None --ckpt_save_steps None", {"max_grad_norm": None}),
        (TRAIN, "-c mixed.yaml", {"ckpt_save_epochs": 3, "seed": 3407, "max_grad_norm": None}),
        (TRAIN, "-c mixed.yaml --ckpt_save_interval 5", {"ckpt_save_epochs": 5}),
        (TRAIN, "-c today.yaml", {"preset": "tiny", "seed": 42}),
        (TRAIN, "-c shared.yaml --model_version v1.2", {"epochs": 3, "seed": 3407}),
        ("train", "-c shared.yaml", {"epochs": 3, "seed": 42}),
        ("train", "-c train.yaml --max_grad_norm 2", {"seed": 3407, "max_grad_norm": 2}),
        (TRAIN, "-c upstream.py", {"zero_stage": 2, "use_recompute": True, "sequence_parallel_shards": 2}),
        (TRAIN, "-c upstream.py", {"bucket_config": {"144p": {"1": [1.0, 32], "32": [0.0, None]}}, "frame_stride": 2}),
        (TRAIN, "-c upstream.py", {"mask_ratios": {"identity": 0.5, "image_head": 0.5}, "qk_norm_legacy": False}),
        (TRAIN, "-c upstream.py --optim_eps 1e-9", {"warmup_steps": 0, "model_max_length": 77, "optim_eps": 1e-9}),
        ("train", "-c smaller.yaml", {"family": "opensora-v1-1", "preset": "tiny", "start_learning_rate": 3e-5}),
        (VAE, "-c vae.yaml", {"feature_loss_weight": 1, "pixel_loss_weight": 0, "perceptual_loss_weight": 0}),
        (VAE, "", {"pixel_loss_weight": 1, "frame_stride": 3, "image_size": [256, 256]}),
        (VAE, "-c vae.yaml --use_real_rec_loss True", {"perceptual_loss_weight": 0.2, "kl_loss_weight": 1e-6}),
        (VAE, "-c vae.yaml --scale_lr True --batch_size 4", {"start_learning_rate": 4e-5, "image_size": [128, 128]}),
        (VAE, "-c vae.yaml --mixed_strategy mixed_video_image --mixed_image_ratio .2", {"mixed_image_ratio": 0.2}),
        (VAE, "-c vae.yaml --mixed_image_ratio .2", {"mixed_image_ratio": 0, "freeze_vae_2d": True}),
        (SAMPLE, "-c sample.yaml", {"condition_frame_length": 5, "aspect_ratio": "9:16", "sampling_steps": 50}),
        (SAMPLE, "-c sample.yaml --condition_frame_length 5", {"condition_frame_length": 1, "fps": 8, "seed": 4}),
        (SAMPLE, "--model_version v1.1 --condition_frame_length 5", {"condition_frame_length": 5, "sampler": "ddpm"}),
        (SAMPLE, "-c sample.yaml --image_size 64 96", {"image_size": [64, 96], "resolution": None}),
        (SAMPLE, "-c sample.yaml --prompt_path p.txt --num_samples 3", {"captions": [], "num_samples": 1}),
        ("sample", "-c sample.yaml --prompt_path p.txt", {"captions": [], "prompt_path": "p.txt"}),
        ("sample", "-c upstream_sample.py", {"condition_frame_length": 5, "save_fps": 12, "sampling_steps": 9}),
        ("scripts/infer_t5.py", "-c sample.yaml", {"captions": ["A kite."], "model_max_length": 120}),
        (
            "scripts/infer_t5.py",
            "-c tiny.yaml --dtype bf16",
            {"t5_model_name_or_path": "random:tiny", "t5_dtype": "bf16"},
        ),
        ("scripts/infer_vae.py", "--transform_name crop_resize", {"transform_name": "resize_crop"}),
        ("scripts/inference_vae.py", "--video_folder clips", {"csv_path": "clips"}),
        ("tools/convert_vae_3d.py", "-s a.pth --spatial_vae_only", {"src": ["a.pth"], "from_vae2d": True}),
    ],
)
def test_meaning(settings, name, line, expected):
    resolved = settings(name, line)
    assert {key: resolved[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "command", "file"),
    [
        (TRAIN, "train", "train.yaml"),
        (TRAIN, "train", "upstream.py"),
        (TRAIN, "train", "tiny.yaml"),
        (VAE, "train", "vae.yaml"),
        (SAMPLE, "sample", "sample.yaml"),
        (SAMPLE, "sample", "upstream_sample.py"),
    ],
)
def test_script_and_command_print_the_same_config_and_read_it_back(script, name, command, file):
    printed = script(name, f"-c {file} --print_config").out
    Path("printed.yaml").write_text(printed)
    for reader in (name, command):
        assert script(reader, "-c printed.yaml --print_config").out == printed
    habits = {TRAIN: "--keep_words False --ema_warmup False --small_clips drop --class_dropout_prob 0.1"}
    habits |= {VAE: "--ema_warmup False", SAMPLE: "--keep_words False"}
    assert script(command, f"-c {file} --print_config {habits[name]}").out == printed


@pytest.mark.parametrize("name", [name for name, entry in SCRIPTS.items() if not entry.job.startswith("legacy.runs")])
def test_the_other_scripts_read_their_printed_config(script, name):
    printed = script(name, f"--{'src' if name.startswith('tools') else 'output_path'} 1e3 --print_config").out
    Path("printed.yaml").write_text(printed)
    assert tuple(script(name, "-c printed.yaml --print_config")) == (printed, "")


def test_a_printed_sampling_config_leaves_to_the_run_what_was_not_set(settings):
    assert not {"vae_checkpoint", "image_size", "num_frames"} & settings("sample", "--ckpt_path run").keys()


def test_each_needless_option_gets_one_line(script):
    lines = script(
        TRAIN, "-c train.yaml --dataset_sink_mode=False --add_datetime False --print_config"
    ).err.splitlines()
    assert sorted(line.split(": ")[1].split()[0] for line in lines) == [
        "dataset_sink_mode",
        "optim",
        "vae_type",
        "val_interval",
    ]


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        (TRAIN, "", "STDiT 1.0"),
        (SAMPLE, "--model_version v1", "STDiT 1.0"),
        (TRAIN, "-c train.yaml --pre_patchify True", "FiT"),
        ("scripts/infer_vae.py", "--resize_by_max_value True", "FiT"),
        (TRAIN, "-c train.yaml --optim came", "Set optim to adamw"),
        (TRAIN, "-c train.yaml --scheduler multi_step_decay", "Use constant or"),
        (TRAIN, "-c train.yaml --noise_scheduler ddpm", "rflow only"),
        (TRAIN, "-c train.yaml --resume old/ckpt/train_resume.ckpt", "pretrained_model_path"),
        (TRAIN, "-c train.yaml --log_level exit(3)", "not the name of a level"),
        (TRAIN, "-c train.yaml --use_ema perhaps", "The command line: use_ema = 'perhaps'"),
        (TRAIN, "-c train.yaml --use 1", "ambiguous"),
        (TRAIN, "-c train.yaml --epoch_s 1", "Did you mean '--epochs'"),
        (TRAIN, "-c train.yaml --validate True", "Set val_csv_path"),
        (TRAIN, "-c sample.yaml", "sample.yaml: the option 'sampling' is unknown"),
        (VAE, "-c tiny.yaml", "trains opensora-vae, and"),
    ],
)
def test_refusal(script, name, line, words):
    assert words in script(name, line, status=2).err.splitlines()[-1]
    assert {path.name for path in Path().iterdir()} == {*FILES, "tiny.yaml"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('model = dict(type="STDiT-XL/2")', "STDiT 1.0"),
        ("grad_clipp = 1.0", "Did you mean 'grad_clip'"),
        ("model = dict(depht=2)", "Did you mean 'model.depth'"),
        ('load = "epoch3"', "model.from_pretrained"),
        ('open("touched", "w")', "not an assignment"),
    ],
)
def test_python_refusal(script, text, words):
    Path("bad.py").write_text(text)
    error = script("train", "-c bad.py --print_config", status=2).err
    assert words in error and "bad.py" in error and not Path("touched").exists()
