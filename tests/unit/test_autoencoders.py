"""Weights, scores, flags and mistakes of the autoencoder families. Nothing here compiles a training graph."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mindspore import Tensor

from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.legacy.scripts import read_request
from mindone_opensora.config.autoencoders import LpipsConfig
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.load import (
    Layer,
    flatten,
    options_of,
    read_layers,
    resolve,
    resolve_training,
)
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.encoders.lpips import Lpips, Perceptual
from mindone_opensora.encoders.spatial_vae import SpatialConfig
from mindone_opensora.families.causal_vae.objective import CausalVaeReconstruction, open_discriminator
from mindone_opensora.families.causal_vae.options import CausalVaeConfig
from mindone_opensora.families.causal_vae.vae import PRESETS, CausalVAEConfig
from mindone_opensora.media import scores
from mindone_opensora.media.transforms import fit_frame
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.training.objectives import autoencoder
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.sources import open_weights
from tests import environments
from tests.made_clips import frame_numbers, write_table
from tests.parity.causal_networks import write_lpips
from tests.reference_cases import assert_close

CONFIGS = Path(__file__).parents[2] / "configs"
SCRIPT = "scripts/train_causalvae.py"


def objectives_of(**options):
    objective = CausalVaeReconstruction(resolve(CausalVaeConfig, [Layer("test", options)]))
    return objective.build([BatchShape(1, 5, 16, 16)], False, ALONE).trained


def write_model(folder, architecture):
    weights = loading.new_weights(architecture, 1)
    write_folder(weights, loading.describe_architecture(architecture), folder)
    return weights


@pytest.mark.parametrize("noise", [2, 60])
def test_psnr_and_ssim_agree_with_scikit_image(noise):
    metrics = pytest.importorskip("skimage.metrics")
    rng = np.random.default_rng(0)
    clip = rng.integers(0, 256, (3, 6, 9, 3)).repeat(4, 1).repeat(3, 2).astype(np.uint8)
    other = np.clip(clip + rng.normal(0, noise, clip.shape), 0, 255).astype(np.uint8)
    pairs = list(zip(clip, other, strict=True))
    assert scores.psnr(clip, other) == pytest.approx(
        np.mean([metrics.peak_signal_noise_ratio(*p) for p in pairs]), 1e-9
    )
    expected = np.mean([metrics.structural_similarity(*pair, channel_axis=2) for pair in pairs])
    assert scores.ssim(clip, other) == pytest.approx(expected, 1e-9)


def test_lpips_is_read_from_a_folder_and_never_falls_back(tmp_path, monkeypatch):
    given = loading.random_weights(Lpips(PORTABLE), 5)
    folder = write_lpips(tmp_path / "vgg", given)
    found = Perceptual(LpipsConfig(vgg_checkpoint=folder), "auto").weights
    assert all(np.array_equal(found.read(name), given.read(name)) for name in given.shapes)

    linear = str((tmp_path / "vgg/vgg.pth").rename(tmp_path / "vgg.pth"))
    monkeypatch.setattr("mindone_opensora.weights.lpips.find_spec", lambda name: None)
    for options, message in [
        ({"vgg_checkpoint": folder}, "pip install --no-deps lpips"),
        ({"vgg_checkpoint": str(tmp_path / "absent")}, "timm/vgg16.tv_in1k"),
        ({"vgg_checkpoint": str(tmp_path)}, "holds neither"),
        ({"vgg_checkpoint": linear}, "does not hold VGG-16"),
        ({"vgg_checkpoint": folder, "lpips_linear_path": f"{folder}/model.safetensors"}, "lacks lin0"),
        ({"vgg_checkpoint": "random:tiny"}, "Use random:vgg"),
    ]:
        with pytest.raises(UserError, match=message):
            Perceptual(LpipsConfig(**options), "auto").check()
    Perceptual(LpipsConfig(vgg_checkpoint=folder, lpips_linear_path=linear), "auto").check()


@pytest.mark.slow
def test_the_real_linear_layers_come_from_the_lpips_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(environments.overlay("lpips==0.1.4"))
    folder = write_lpips(tmp_path / "vgg", loading.random_weights(Lpips(PORTABLE), 5))
    (tmp_path / "vgg/vgg.pth").unlink()
    weights = Perceptual(LpipsConfig(vgg_checkpoint=folder), "auto").weights
    assert weights.origin.endswith("v0.1/vgg.pth")
    layers = [weights.read(f"lin{stage}.model.1.weight") for stage in range(5)]
    assert all(layer.min() >= 0 and layer.max() > 0 for layer in layers)  # they were fitted under that constraint


def test_a_checkpoint_of_upstreams_trainer_gives_either_weights_and_the_discriminator(tmp_path):
    torch = pytest.importorskip("torch")
    new = objectives_of(preset="tiny", disc_start=1, disc_channels=4)
    vae, critic = ({n: torch.from_numpy(o.start.read(n)) for n in o.start.shapes} for o in new.values())
    shadow = {f"module.{name}": tensor + 1 for name, tensor in vae.items() if name.startswith("decoder.")}
    loss = {f"discriminator.{name}": tensor + 2 for name, tensor in critic.items()}
    loss |= {"logvar": torch.zeros(()), "discriminator.main.3.num_batches_tracked": torch.tensor(3)}
    adam = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))]).state_dict()
    saved = {"state_dict": {"gen_model": vae | {"loss.logvar": torch.zeros(())}, "dics_model": loss}, "epoch": 1}
    file = tmp_path / "checkpoint-2000.ckpt"
    torch.save(saved | {"ema_state_dict": shadow, "optimizer_state": {"gen_optimizer": adam}}, file)
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "CausalVAEModel", **new["vae"].config}))

    for ema in (True, False):
        weights = open_weights(tmp_path, ema=ema)
        assert weights.ema == ema and loading.architecture_of(weights, CausalVAEConfig) == PRESETS["tiny"]
        for name, tensor in vae.items():  # the encoder was frozen, and has no average
            assert np.array_equal(weights.read(name), (tensor + (ema and name.startswith("decoder."))).numpy())
    start = objectives_of(pretrained_model_path=str(tmp_path), disc_checkpoint=str(file), disc_start=1, disc_channels=4)
    assert all(np.array_equal(start["discriminator"].start.read(n), (t + 2).numpy()) for n, t in critic.items())
    torch.save({"state_dict": vae}, file)
    with pytest.raises(UserError, match="holds no discriminator"):
        open_discriminator(str(file))


@pytest.mark.usefixtures("graph_mode")
def test_a_start_from_a_per_frame_vae_encodes_an_image_as_that_vae_does(tmp_path):
    flat = SpatialConfig(block_out_channels=(32, 64), layers_per_block=1)
    weights = write_model(tmp_path / "flat", flat)
    levels = {
        "encoder_resnet_blocks": ["ResnetBlock2D", "ResnetBlock3D"],
        "decoder_resnet_blocks": ["ResnetBlock3D"] * 2,
    }
    levels |= {"encoder_spatial_downsample": ["Spatial2xTime2x3DDownsample", ""], "hidden_size_mult": [1, 2]}
    levels |= {"decoder_spatial_upsample": ["", "Spatial2xTime2x3DUpsample"], "hidden_size": 32, "num_res_blocks": 1}
    (tmp_path / "config.json").write_text(json.dumps(levels))
    paths = {"pretrained_model_path": str(tmp_path / "flat"), "model_config_path": str(tmp_path / "config.json")}
    objective = objectives_of(**paths)["vae"]
    causal = loading.load_into(objective.network, objective.start)
    per_frame = loading.load_into(loading.build_network(flat, PORTABLE), weights)
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, 8, 8)).astype(np.float32)
    assert_close(
        causal.encoder(Tensor(image[:, :, None])).asnumpy()[:, :, 0], per_frame.encoder(Tensor(image)).asnumpy()
    )
    # Diffusers counts the decoder's levels from the coarsest.
    kernel = objective.start.read("decoder.up.0.block.0.conv1.conv.weight")
    assert np.array_equal(kernel[:, :, 2], weights.read("decoder.up_blocks.1.resnets.0.conv1.weight"))
    assert not kernel[:, :, :2].any()


def test_a_frozen_encoder_includes_its_projection():
    parameters = dict(objectives_of(preset="tiny", freeze_encoder=True)["vae"].network.parameters_and_names())
    assert {name.split(".")[0] for name, p in parameters.items() if p.requires_grad} == {"decoder", "post_quant_conv"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"encoder_attention": "AttnBlock3D"}, "encoder_attention"),
        ({"decoder_temporal_upsample": ["", "", "TimeUpsample2x", ""]}, "decoder_temporal_upsample.2"),
        ({"attn_resolutions": [16]}, "attn_resolutions"),
        ({"hidden_size_mult": [1, 2]}, "one entry for each"),
        ({"hidden_size": 48}, "multiple of 32"),
        ({"num_res_blocks": 10**9}, "num_res_blocks"),
        ({"decoder_spatial_upsample": [""] * 4}, "must undo"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_a_config_that_is_not_v1_2s_kind_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        loading.parse_architecture(CausalVAEConfig, dataclasses.asdict(PRESETS["full"]) | fields, "config.json")


def test_the_example_command_of_upstreams_trainer():
    line = """--exp_name first --ckpt_dir out --video_path clips --eval_video_path held --resolution 320 --num_frames 25
        --batch_size 1 --sample_rate 2 --dynamic_sample False --mix_precision bf16 --disc_start 2000 --max_steps 9
        --save_ckpt_step 2000 --eval_steps 500 --eval_batch_size 4 --eval_num_frames 33 --eval_sample_rate 3
        --eval_subset_size 50 --eval_lpips --ema --ema_decay 0.99 --perceptual_weight 0.5 --loss_type l2 --lr 2e-5
        --disc_cls causalvideovae.model.losses.LPIPSWithDiscriminator3D --pretrained_model_name_or_path vae"""
    config = read_request(SCRIPT, line.split()).config
    expected = {"output_path": "out/first", "csv_path": "clips", "val_csv_path": "held", "image_size": (320, 320)}
    expected |= {"transform_name": "crop", "random_stride": False, "dtype": "bf16", "disc_start": 2000, "seed": 1234}
    expected |= {"train_steps": 9, "epochs": None, "val_batches": 13, "val_num_frames": 33, "eval_lpips": True}
    expected |= {"use_ema": True, "perceptual_loss_weight": 0.5, "start_learning_rate": 2e-5, "max_grad_norm": None}
    expected |= {"pretrained_model_path": "vae", "use_recompute": True, "family": "causalvae"}
    settings = flatten(Layer("", config.model_dump()), options_of(CausalVaeConfig))
    assert {name: settings[name] for name in expected} == expected


def test_a_pickled_checkpoint_starts_a_run_and_does_not_continue_one():
    with pytest.raises(UserError, match="not_resume_training_process"):
        read_request(SCRIPT, ["--resume_from_checkpoint", __file__])
    config = read_request(SCRIPT, ["--resume_from_checkpoint", __file__, "--not_resume_training_process"]).config
    assert config.model.pretrained_model_path == config.adversarial.disc_checkpoint == __file__


@pytest.mark.parametrize(
    ("stage", "terms", "frozen"),
    [(1, {"feature", "identity"}, True), (2, {"feature"}, False), (3, {"pixel", "perceptual", "kl"}, False)],
)
def test_the_stages_of_open_soras_vae(stage, terms, frozen):
    layers = read_layers(CONFIGS / f"opensora-vae/stage{stage}.yaml")
    config = resolve_training(layers)
    assert {name.removesuffix("_loss_weight") for name, value in config.loss if value} == {"loss_type", *terms}
    assert (config.model.freeze_vae_2d, config.lengths.random_lengths) == (frozen, stage == 3)


@pytest.mark.parametrize(
    ("config", "line", "fits"),
    [
        ("causalvae/train.yaml", "--image_size 512 512", True),
        ("causalvae/train.yaml", "--image_size 512 512 --use_recompute False", False),
        ("opensora-vae/stage1.yaml", "", True),
        ("opensora-vae/stage3.yaml", "", True),
    ],
)
def test_plan_needs_no_weights_and_finds_settings_that_fit(config, line, fits, script):
    report = json.loads(script("plan", f"{line} --json -c", CONFIGS / config).out)
    assert report["fits"] == fits and (fits or report["cheapest"]["use_recompute"])


@pytest.mark.parametrize(("side", "warns"), [(320, False), (1024, True)])
def test_training_on_a_card_warns_of_a_batch_that_will_not_fit(side, warns, monkeypatch):
    said = []
    monkeypatch.setattr("mindone_opensora.backend.device.current", lambda: "Ascend")
    monkeypatch.setattr("mindone_opensora.backend.card.memory_gib", lambda: 64)
    monkeypatch.setattr(autoencoder.log, "warning", lambda text, *values: said.append(text % values))
    objective = CausalVaeReconstruction(resolve(CausalVaeConfig, read_layers(CONFIGS / "causalvae/train.yaml")))
    objective.kernels_for([BatchShape(1, 25, side, side)], False)
    assert any(f"25x{side}x{side}" in line for line in said) == warns


def test_crop_keeps_the_scale_unless_the_frame_is_too_small():
    frame = np.random.default_rng(0).integers(0, 256, (9, 15, 3), np.uint8)
    assert np.array_equal(fit_frame(frame, (4, 8), "crop"), frame[2:6, 4:12])  # halves go to the even side
    assert np.array_equal(fit_frame(frame, (12, 12), "crop"), fit_frame(frame, (12, 12)))


def test_random_stride_takes_every_stride_up_to_frame_stride(tmp_path):
    options = {"image_size": (48, 64), "num_frames": 5, "frame_stride": 3, "num_parallel_workers": 1}
    config = DataConfig(csv_path=write_table(tmp_path, [40]), random_stride=True, **options)
    with Loader(load_dataset(config), config, 0) as loader:
        windows = [
            frame_numbers(b.pixels[0]) for b in loader.load(MicroBatch(0, n, (5, 48, 64), (0,)) for n in range(20))
        ]
    assert {window[-1] - window[0] + 1 for window in windows} == {5, 10, 15}


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        ("train", "--num_frames 8", "Set num_frames to 5 or 9"),
        ("train", "--image_size 12 32 --perceptual_loss_weight 1 --vgg_checkpoint random:vgg", "at least 16"),
        ("train", "--perceptual_loss_weight 1 --vgg_checkpoint ./absent", "LPIPS needs VGG-16"),
        ("train", "--disc_checkpoint absent", "neither a run nor a file"),
        ("train", "--disc_checkpoint absent --disc_start None", "Set disc_start"),
        ("train", "--model_config_path vae/config.json", "both describe the model"),
        ("train", "--preset full --pretrained_model_path vae", "do not match"),
        ("reconstruct", "--enable_tiling --tile_size 100", "multiples of 4"),
        ("reconstruct", "--enable_tiling --tile_frames 8", "Use 9"),
        ("reconstruct", "--enable_tiling --vae_checkpoint random:tiny", "does not apply to random:tiny"),
        ("reconstruct", "--use_temporal_vae False", "no per-frame half"),
        ("reconstruct", "--eval_lpips --vgg_checkpoint ./absent", "LPIPS needs VGG-16"),
    ],
)
def test_mistakes(command, line, message, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path, [9])
    (tmp_path / "table.csv").write_text("path,num_frames,height,width\n0.mp4,9,48,64\n")
    write_model(tmp_path / "vae", PRESETS["tiny"])
    start = f"-c {CONFIGS}/causalvae/tiny.yaml --batch_size 1" if command == "train" else "--vae_checkpoint vae"
    assert message in script(command, f"{start} --csv_path table.csv --output_path out {line}", status=2).err


@pytest.mark.parametrize("overflows", [False, True])
def test_reconstruct_takes_a_per_frame_vae_as_it_is_and_names_the_remedy_for_nan(
    overflows, script, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path, [3])
    write_model(tmp_path / "flat", SpatialConfig(block_out_channels=(32, 32), layers_per_block=1))
    codec = SimpleNamespace(frame_moments=lambda pixels: np.zeros((1, 8, 3, 8, 8), np.float32))
    codec.decode_frames = lambda latents: np.full((1, 3, 3, 16, 16), np.nan if overflows else 0, np.float32)
    monkeypatch.setattr("mindone_opensora.encoders.frame_autoencoder.FrameAutoencoder.codec", codec)
    printed = script("reconstruct", "--vae_checkpoint flat --csv_path . --image_size 16 16", status=2 * overflows)
    assert "--vae_dtype bf16" in printed.err if overflows else "Mean PSNR" in printed.out
