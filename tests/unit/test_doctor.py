import dataclasses
import re
from pathlib import Path

import mindspore
import numpy as np
import pytest
from mindspore import ops

from mindone_opensora.backend import card
from mindone_opensora.backend.kernels import PORTABLE, checks, reference
from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.main import main
from mindone_opensora.cli.purpose import names_a_training_job
from mindone_opensora.commands import doctor
from mindone_opensora.commands.diagnosis import job, parts
from mindone_opensora.commands.diagnosis.distances import GRADIENT, compare_networks
from mindone_opensora.commands.diagnosis.report import Report
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.training.objectives.denoising import Denoising

pytestmark = pytest.mark.usefixtures("graph_mode")


def wrong_values(x):
    return ops.relu(x)


def wrong_gradient(x):
    return ops.stop_gradient(reference.gelu(x) - x) + x


def not_a_number(x):
    return ops.sqrt(x)


@pytest.mark.parametrize("gelu", [wrong_values, wrong_gradient, not_a_number])
def test_a_wrong_kernel_fails_even_at_the_loosest_tolerance(gelu):
    result = doctor.compare_kernel("gelu", dataclasses.replace(PORTABLE, gelu=gelu))
    assert not result._replace(tolerance=max(checks.TOLERANCES.values())).passed


def test_the_stock_operator_passes():
    assert doctor.compare_kernel("gelu", dataclasses.replace(PORTABLE, gelu=ops.GeLU())).passed


@pytest.mark.parametrize(("version", "suits"), [("8.2.RC1", True), ("7.0.1", False), (None, False)])
def test_cann_is_compared_with_what_mindspore_was_built_for(version, suits, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    if version:
        (tmp_path / "compiler").mkdir()
        (tmp_path / "compiler" / "version.info").write_text(f"Version={version}\nversion_dir=x\n")
    verdict, text = doctor.cann_verdict()
    assert verdict == suits and (version or "not found") in text


@pytest.mark.slow
def test_doctor_passes_on_the_cpu_and_says_what_it_left_out(capsys):
    assert main(["doctor", "--device_target", "CPU"]) == 0
    report = capsys.readouterr().out
    assert "ok    training step" in report and "fused kernels are not checked" in report


@pytest.mark.parametrize(
    ("file", "version", "suits", "advice"),
    [
        ("compiler/version.info", "8.5.0", True, "install 9.1 first"),
        ("compiler/version.info", "7.0.1", False, "Install 9.1"),
        ("share/info/runtime/version.info", "9.1.0", True, "built against CANN 9.1"),
    ],
)
def test_the_matching_cann_is_named(file, version, suits, advice, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"Version={version}\n")
    verdict, text = doctor.cann_verdict()
    assert verdict == suits and text.endswith(advice)


def test_the_dockerfile_starts_from_the_cann_that_its_mindspore_was_built_against():
    text = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert f"ARG MINDSPORE_VERSION={mindspore.__version__}\n" in text
    assert re.search(r"CANN_IMAGE=\S+:(\d+\.\d+)", text)[1] == card.matching_cann_version()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("EC0010: Failed to import Python module [No module named 'attr'.]", "Run `pip install attrs`."),
        ("ModuleNotFoundError: No module named 'tbe.common'", "Source its set_env.sh, and keep its PYTHONPATH."),
        ("Launch kernel failed", "Launch kernel failed"),
    ],
)
def test_a_failure_of_the_operator_compiler_names_its_remedy(error, advice, capsys):
    report = Report()
    with report.checking("operator compiler", doctor.compiler_advice):
        raise RuntimeError(error)
    assert not report.passed and capsys.readouterr().out.endswith(f"{advice}\n")
    assert report.record["checks"][0]["text"].endswith(advice)


def no_update(weights, *others):
    return weights


def test_the_compiled_operators_are_compared_with_adamws_formula(monkeypatch):
    assert doctor.compare_compiled_operators().passed
    monkeypatch.setattr(ops, "AdamWeightDecay", lambda: no_update)
    assert not doctor.compare_compiled_operators().passed


def results(weight, bias):
    return {"loss": np.ones(()), f"{GRADIENT}a.weight": np.array(weight), f"{GRADIENT}a.bias": np.array(bias)}


@pytest.mark.parametrize(
    ("weight", "bias", "blamed"),
    [
        ([3.01, 4.0], [1e-3], None),  # a bias whose gradient is 0 gets rounding errors
        ([4.0, 3.0], [0.0], "a.weight"),  # the right norm
        ([3.0, np.nan], [0.0], "a.weight"),
        ([3.0, 4.0], [2.0], "a.bias"),
    ],
)
def test_networks_are_compared_parameter_by_parameter(weight, bias, blamed):
    value, gradient = compare_networks(results(weight, bias), results([3.0, 4.0], [0.0]), {}, lambda _: "bf16")
    assert value.passed and (None if gradient.passed else gradient.name.removeprefix(GRADIENT)) == blamed


@pytest.mark.parametrize(("rounded", "passes"), [([3.0, 4.0], False), ([3.0, 4.5], True), ([3.0, np.inf], False)])
def test_a_tensor_that_rounding_moves_on_the_cpu_may_be_further_off(rounded, passes):
    actual, expected = results([4.0, 3.0], [0.0]), results([3.0, 4.0], [0.0])
    assert compare_networks(actual, expected, results(rounded, [0.0]), lambda _: "bf16")[1].passed == passes


@pytest.mark.parametrize(
    ("text", "is_job"), [("dtype: fp16", False), ("runtime: {jit_level: O0}", False), ("lora_rank: 4", True)]
)
def test_a_config_of_doctors_own_options_is_no_job(text, is_job, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    assert names_a_training_job(["-c", str(tmp_path / "c.yaml")]) == is_job


def job_config(name, **changes):
    layers = [*read_layers(name), Layer("test", changes)]
    return resolve_training(layers)


@pytest.fixture
def nothing_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with job.without_downloads():
        yield


@pytest.mark.usefixtures("nothing_downloaded")
@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("wan/2.1-t2v-1.3b-lora", 1536),
        ("wan/2.2-ti2v-5b-full", 3072),
        ("wan/2.1-i2v-14b-720p-lora", 5120),
        ("wan/2.2-t2v-a14b-lora", 5120),
        ("cogvideox/2b-lora", 1920),
        ("cogvideox/5b-i2v-lora", 3072),
        ("cogvideox/1.5-t2v-sft", 3072),
        ("opensora-v1-1/stage3", 1152),
        ("opensora-v1-2/stage2", 1152),
    ],
)
def test_without_its_weights_a_job_keeps_its_width_and_gets_a_few_thousand_tokens(name, width):
    config, absent = job.with_stand_ins(job_config(name))
    block = parts.Block.of(config)
    tokens, found = re.match(r"([\d,]+) tokens of width (\d,\d+)", block.size).groups()
    assert "pretrained_model_path" in absent and block.sources[0].origin is None
    assert 1000 < int(tokens.replace(",", "")) < 5000 and found == f"{width:,}"
    assert parts.Text(config).size == "3 layers of width 4,096" and parts.Vae(config).sources[0].origin is None


def test_a_wrong_local_path_gets_no_stand_in(tmp_path):
    config, absent = job.with_stand_ins(job_config("wan/tiny-t2v", vae_checkpoint=str(tmp_path / "typo")))
    assert not absent
    with pytest.raises(UserError, match="typo' do not exist"):
        parts.Vae(config).run()


def test_the_shortened_text_encoder_gives_what_the_whole_one_does():
    """This one has few layers, so only its table of tokens is cut."""
    config = job_config("wan/2.1-t2v-1.3b-lora", model_path=str(Path(__file__).parents[1] / "pipelines/wan"))
    part, whole = parts.Text(config), Denoising(config).model.text
    assert part.text.architecture.vocab_size < whole.architecture.vocab_size
    np.testing.assert_allclose(part.run()["embeddings"], np.concatenate(whole.embed(part.captions)), atol=1e-6)
