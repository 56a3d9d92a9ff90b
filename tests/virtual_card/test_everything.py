"""Every family, type and way of running on the virtual card, each beside the same command on the CPU or on one card."""

import re
import sys
from functools import cache

import numpy as np
import pytest
from PIL import Image

from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from tests.distributed.conftest import VARIANTS, WATCHED, sampling
from tests.distributed.jobs import ROOT, TABLE, TRAINING, Job, assert_equivalent, logged
from tests.virtual_card.cards import (
    ON_THE_CARD,
    assert_follows,
    cards,
    largest_gap,
    latents_in,
    on_card,
    probe,
    relative_error,
    run,
    training,
)

pytestmark = [*ON_THE_CARD, pytest.mark.long]
STILL = TABLE.parent / "clips/still.png"
LPIPS = ["--vgg_checkpoint", "random:vgg", "--perceptual_loss_weight", 0.1, "--vae_micro_batch_size", 4]
VALIDATION = ["--val_csv_path", TABLE, "--val_steps", 4, "--val_batches", 2]
# A name, to the config, what training adds to it, and what sampling needs.
DENOISERS = {
    "1.2": (
        "opensora-v1-2/tiny",
        ["--use_recompute", *VALIDATION],
        ["--reference_path", STILL, "--loop", 2, "--num_frames", 34, "--batch_size", 2],
    ),
    "1.2-lora": ("opensora-v1-2/tiny", ["--lora_rank", 4], []),
    "1.1": ("opensora-v1-1/tiny", ["--use_recompute"], []),
    "cogvideox": ("cogvideox/tiny-t2v", ["--use_recompute", *VALIDATION], []),
    "cogvideox-lora": ("cogvideox/tiny-t2v", ["--training_type", "lora"], []),
    "cogvideox-i2v": ("cogvideox/tiny-i2v", ["--dynamic_shapes", "True"], ["--reference_path", STILL]),
}
AUTOENCODERS = {
    "opensora-vae": ("opensora-vae/tiny", []),
    "opensora-vae-lpips": ("opensora-vae/tiny", [*LPIPS, "--dynamic_shapes", "True", "--use_recompute"]),
    "causalvae": ("causalvae/tiny", ["--disc_start", 2]),
    "causalvae-lpips": ("causalvae/tiny", [*LPIPS, "--disc_start", 2, "--dynamic_shapes", "True", "--use_recompute"]),
}


def each(name, values):
    """Values whose names begin alike share a worker, and with it their runs on the CPU."""
    marked = [pytest.param(value, marks=pytest.mark.xdist_group(f"card-{value.split('-')[0]}")) for value in values]
    return pytest.mark.parametrize(name, marked)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def train(name, dtype=None, *more):
        """On the CPU if no type is given."""
        config, settings, *_ = (DENOISERS | AUTOENCODERS)[name]
        if name.endswith("-lora"):
            settings = [*settings, "--pretrained_model_path", train(name.removesuffix("-lora"))]
            settings += ["--preset", "None"] * name.startswith("1.2")
        output = tmp_path_factory.mktemp(f"{name}-{dtype or 'cpu'}-")
        command = training(config, output, "--train_steps", 4, *settings, *more)
        if dtype:
            on_card(*command, "--dtype", dtype, *["--init_loss_scale", 256] * (dtype == "fp16"))
        else:
            run(*command)
        return output

    return train


def pictures_in(folder):
    return np.stack([np.asarray(Image.open(path), float) for path in sorted(folder.glob("*.png"))])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@each("name", DENOISERS)
def test_training_follows_the_cpu(trained, name, dtype):
    assert_follows(trained(name, dtype), trained(name))
    scores, expected = (read_metrics(folder / VALIDATION_FILE) for folder in (trained(name, dtype), trained(name)))
    assert [entry["val_loss"] for entry in scores] == pytest.approx([entry["val_loss"] for entry in expected], rel=0.02)


@each("name", [name for name in DENOISERS if "lora" not in name])
def test_sampling_follows_the_cpu_in_both_types(trained, name, tmp_path):
    command = ["mindone-opensora", "sample", "--ckpt_path", trained(name), "--captions", "a red corner", "b"]
    command += ["--sampling_steps", 6, "--save_latent", "--save_format", "png", *DENOISERS[name][2]]
    run(*command, "--output_path", tmp_path / "cpu")
    run(*command, "--output_path", tmp_path / "other", "--ckpt_path", trained(name, None, "--seed", 1))
    assert relative_error(latents_in(tmp_path / "other"), latents_in(tmp_path / "cpu")) > 0.3, "the network must show"
    for dtype, tolerance in (("bf16", 0.1), ("fp16", 0.02)):
        types = [word for option in ("--dtype", "--vae_dtype", "--t5_dtype") for word in (option, dtype)]
        on_card(*command, *types, "--output_path", tmp_path / dtype)
        errors = [relative_error(read(tmp_path / dtype), read(tmp_path / "cpu")) for read in (latents_in, pictures_in)]
        print(f"{name} in {dtype}: the latents differ by {errors[0]:.2%}, and the pixels by {errors[1]:.2%}")
        assert max(errors) < tolerance


@pytest.mark.parametrize(
    "option", [("--jit_level", "O0"), ("--mode", 1), ("--enable_flash_attention", "False")], ids=str
)
@pytest.mark.xdist_group("card-1.2")
def test_other_ways_to_run_follow_the_cpu(trained, option):
    assert_follows(trained("1.2", "bf16", *option), trained("1.2"))


@each("name", AUTOENCODERS)
def test_an_autoencoder_trains_and_reconstructs_as_on_the_cpu(trained, name, tmp_path):
    assert_follows(trained(name, "bf16"), trained(name))
    if "causal" in name:
        assert largest_gap(trained(name, "bf16"), trained(name), "discriminator_loss") < 0.02
    if "lpips" not in name:
        command = ["mindone-opensora", "reconstruct", "--vae_checkpoint", trained(name), "--csv_path", TABLE]
        command += ["--image_size", 16, 24, "--num_frames", 5, "--output_path"]
        printed = [run(*command, tmp_path / "cpu")]
        printed += [on_card(*command, tmp_path / dtype, "--vae_dtype", dtype) for dtype in ("bf16", "fp16")]
        expected, *scores = (float(re.search(r"PSNR ([\d.]+) dB", text)[1]) for text in printed)
        assert scores == pytest.approx([expected] * 2, abs=0.1)


@pytest.mark.xdist_group("card-t5")
def test_published_t5_weights_in_every_type():
    errors = probe("t5_errors", "google/flan-t5-small")[0]
    print(errors)
    assert errors["bf16"] < 0.05 and errors["fp16"] < 0.01


@pytest.mark.xdist_group("card-t5")
def test_the_encoders_leave_the_card_after_each_validation(tmp_path):
    found, printed = probe("memory_around_validation", tmp_path / "cache", tmp_path / "run")
    first, second, third = found["freed"]  # the VAE each time, and never T5
    assert found["status"] == 0 and first - second < found["t5_bytes"] / 2 and second == third > 0
    assert "can not be offloaded" not in printed
    assert len({entry["val_loss"] for entry in read_metrics(tmp_path / "run" / VALIDATION_FILE)}) == 3


WITHOUT_NETWORKS = ("test_captions", "test_data")
PARITY = sorted(path.stem for path in ROOT.glob("tests/parity/test_*.py") if path.stem not in WITHOUT_NETWORKS)


@each("name", PARITY)
def test_every_parity_case_in_bf16(name):
    command = [sys.executable, "-m", "pytest", "-q", f"tests/parity/{name}.py"]
    assert " passed" in on_card(*command, OPENSORA_PARITY="bf16")


@pytest.mark.xdist_group("card-ascend")
def test_the_tests_for_a_card():
    summary = on_card(sys.executable, "-m", "pytest", "-q", "tests/ascend")
    assert " passed" in summary and "skipped" not in summary


@pytest.mark.xdist_group("card-doctor")
def test_doctor_on_two_small_cards(tmp_path):
    printed = on_card("--cards", 2, "--gib", 29.5, "--log_dir", tmp_path, "mindone-opensora", "doctor")
    assert "ok    collectives among 2 ranks" in printed and "FAIL" not in printed
    assert "made for cards of 64 GB. Pass --max_device_memory 27GB" in printed


@pytest.mark.xdist_group("card-doctor")
def test_a_rank_waits_for_a_slow_one_as_long_as_hccl_is_told_to():
    command = ["--cards", 2, "--launcher", "mpirun", ROOT / "tests/virtual_card/probes.py", "one_slow_rank"]
    assert '"HCCL_EXEC_TIMEOUT": "6000"' in on_card(*command)
    assert "did not arrive within HCCL_EXEC_TIMEOUT" in on_card(*command, status=1, HCCL_EXEC_TIMEOUT="1")


FP32 = {"device_target": "Ascend", "dtype": "fp32"}
STAGE_3 = VARIANTS["stage3"]
TWO_WAY = {"sequence_parallel_shards": 2, "gradient_accumulation_steps": 2}


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    return FP32 | {"cache_folder": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def one_card(tmp_path_factory, cached):
    job = Job(tmp_path_factory.mktemp("one_card"))
    job.add("cache", "cache", TRAINING | cached)
    job.train("whole", gradient_accumulation_steps=2, **cached, **WATCHED)
    job.train("offloaded", gradient_accumulation_steps=2, **cached, **WATCHED, **VARIANTS["stage3-offload"])
    job.add("sample", "sample", sampling(job.folder, **FP32))
    return job.run(cards(1))


@pytest.fixture(scope="module")
def two_cards(tmp_path_factory, cached, one_card):
    job = Job(tmp_path_factory.mktemp("two_cards"))
    for name, settings in VARIANTS.items():
        job.train(name, **cached, **settings, **(WATCHED if name == "stage3" else {}))
    job.train("sequence", **cached, **TWO_WAY)
    job.train("overflow", **cached | {"dtype": "fp16"}, zero_stage=2, init_loss_scale=2**30, loss_scale_factor=2**20)
    job.add("sample", "sample", sampling(one_card, sequence_parallel_shards=2, **FP32))
    return job.run(cards(2))


@pytest.mark.xdist_group("card-ranks")
class TestSeveralCards:
    @pytest.mark.parametrize("split", [*VARIANTS, "sequence"])
    def test_in_fp32_every_split_is_the_same_run(self, two_cards, one_card, split):
        assert_equivalent(two_cards / split, one_card / "whole")

    def test_offloaded_weights_come_back_for_each_batch_and_for_validation(self, one_card):
        assert_equivalent(one_card / "offloaded", one_card / "whole")

    def test_two_by_two_cards_with_subgroups_make_the_same_run(self, one_card, cached, tmp_path):
        job = Job(tmp_path)
        job.train("two-by-two", sequence_parallel_shards=2, **cached, **STAGE_3)
        assert_equivalent(job.run(cards(4)) / "two-by-two", one_card / "whole")

    def test_sharded_cards_validate_as_one_does(self, two_cards, one_card):
        losses, expected = (read_metrics(run / VALIDATION_FILE) for run in (two_cards / "stage3", one_card / "whole"))
        assert [entry["val_loss"] for entry in losses] == pytest.approx([e["val_loss"] for e in expected], rel=1e-5)
        assert [entry["step"] for entry in losses] == [0, 2, 4, 5]

    def test_all_ranks_skip_an_update_that_overflows(self, two_cards):
        assert logged(two_cards / "overflow", "skipped") == [True, None, None, None, None]

    def test_sequence_parallel_sampling_with_a_reference(self, two_cards, one_card):
        assert relative_error(latents_in(two_cards / "sample"), latents_in(one_card / "sample")) < 1e-4
