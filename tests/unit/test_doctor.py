import dataclasses

import pytest
from mindspore import ops

from mindone_opensora.backend import kernel_checks, reference
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.cli.main import main
from mindone_opensora.commands import doctor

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
    assert not result._replace(tolerance=max(kernel_checks.TOLERANCES.values())).passed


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
