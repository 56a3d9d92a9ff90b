"""`doctor` passes on a card that is right, and fails on one with a planted fault."""

import json
import re
import sys

import huggingface_hub
import pytest

from tests.distributed.jobs import ROOT
from tests.virtual_card.cards import ON_THE_CARD, on_card

pytestmark = ON_THE_CARD
WAN = ["-c", "wan/2.1-t2v-1.3b-lora", "--model_path", ROOT / "tests/pipelines/wan"]
SDXL = "stabilityai/sdxl-vae"
WITH_A_FAULT = """
import sys

from mindone_opensora.cli.main import main
from mindone_opensora.commands import doctor
from tests.virtual_card.faults import FAULTS

fault, part, *arguments = sys.argv[1:]
every_part = doctor.parts_of
doctor.parts_of = lambda config: {part: every_part(config)[part]}  # the others would only take time
with FAULTS[fault]():
    sys.exit(main(["doctor", *arguments]))
"""


def long(*values, group):
    return pytest.param(*values, marks=[pytest.mark.long, pytest.mark.xdist_group(f"card-doctor-{group}")], id=group)


def failures(fault, part, *arguments):
    printed = on_card(sys.executable, "-c", WITH_A_FAULT, fault, part, *arguments, status=1)
    print(printed)
    return re.findall(r"(?m)^FAIL  (.*)", printed)


@pytest.mark.parametrize(
    ("job", "weights"),
    [
        pytest.param(WAN, "given", id="wan"),
        long(["-c", "wan/tiny-i2v"], "random", group="wan-i2v"),
        long(["-c", "cogvideox/tiny-i2v"], "random", group="cogvideox"),
        long(["-c", "opensora-v1-2/tiny"], "random", group="opensora-v1-2"),
        long(["-c", "opensora-v1-1/tiny"], "random", group="opensora-v1-1"),
        long(["-c", "opensora-vae/tiny"], "random", group="opensora-vae"),
        long(["-c", "causalvae/tiny"], "random", group="causalvae"),
    ],
)
def test_a_job_passes(job, weights):
    printed = on_card("mindone-opensora", "doctor", *job, "--dtype", "bf16", "--json")
    (line,) = re.findall(r"(?m)^\{.*", printed)
    print(printed.replace(line, ""))
    report = json.loads(line)
    assert report["passed"] and report["device"] == "virtual card" and "/" not in line
    assert "operator compiler" in [check["name"] for check in report["checks"]]
    parts = [check for check in report["checks"] if "weights" in check]
    assert {source for part in parts for source in part["weights"].values()} == {weights}
    assert parts[-1]["gaps"][-1]["of"].startswith("gradient of")
    assert all(0 < gap["gap"] < gap["allowed"] for gap in parts[-1]["gaps"])
    if job == WAN:
        assert "in fp32, decoding in bf16:" in printed


@pytest.mark.parametrize(
    ("fault", "part", "job", "blamed"),
    [
        pytest.param("rotation", "block", WAN, r"attn1\.to_[qk]", id="wan"),
        long("rms_norm_gain", "block", ["-c", "wan/tiny-i2v"], "norm_", group="wan-i2v"),
        long("rotation", "block", ["-c", "cogvideox/tiny-i2v"], r"attn1\.(to|norm)_[qk]", group="cogvideox"),
        long("attention_keys", "block", ["-c", "opensora-v1-2/tiny"], "attn", group="opensora-v1-2"),
        long("attention_keys", "block", ["-c", "opensora-v1-1/tiny"], "attn", group="opensora-v1-1"),
        long("group_norm_bias", "trained networks", ["-c", "opensora-vae/tiny"], "norm", group="opensora-vae"),
        long("convolution_filters", "trained networks", ["-c", "causalvae/tiny"], "weight", group="causalvae"),
    ],
)
def test_a_job_fails_with_a_fault_and_names_a_parameter_that_it_harms(fault, part, job, blamed):
    (failure,) = failures(fault, part, *job, "--dtype", "bf16")
    assert failure.startswith(part) and re.search(rf"gradient of .*{blamed}\S* off by", failure)


@pytest.mark.long
@pytest.mark.xdist_group("card-doctor-sdxl")
def test_sdxls_released_vae_passes_although_bf16_moves_its_latents_far():
    huggingface_hub.snapshot_download(SDXL, allow_patterns=["config.json", "diffusion_pytorch_model.safetensors"])
    job = ["-c", "opensora-v1-1/tiny", "--vae_checkpoint", SDXL, "--vae_dtype", "bf16"]
    printed = on_card(sys.executable, "-c", WITH_A_FAULT, "attention_keys", "VAE", *job)  # it harms gradients alone
    print(printed)
    assert re.search(r"ok    VAE.*weights of .*sdxl-vae", printed)


@pytest.mark.long
@pytest.mark.xdist_group("card-doctor-rotation")
def test_without_a_config_a_wrong_rotation_fails():
    failed = {failure.partition(":")[0] for failure in failures("rotation", "")}
    assert {"rotary positions", "rotary positions after text"} <= failed
    assert not any("attention" in name for name in failed)
