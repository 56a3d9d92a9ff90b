"""What `mindone-opensora doctor` checks on a card. Run it by itself, since a process has one device."""

import pytest

from mindone_opensora.backend import device, fast_kernels, kernels
from mindone_opensora.commands import doctor
from mindone_opensora.config.schema import RuntimeConfig

pytestmark = pytest.mark.skipif(device.detect() != "Ascend", reason="needs an Ascend card")


@pytest.fixture(scope="module", params=["bf16", "fp16"])
def fused(request):
    device.start(RuntimeConfig(device_target="Ascend"))
    with fast_kernels.using(True):
        yield kernels.select("denoiser", request.param, fused_attention=True)


def test_cann_suits_mindspore():
    suits, text = doctor.cann_verdict()
    assert suits, text


@pytest.mark.parametrize("name", doctor.CASES)
def test_kernel_equals_its_portable_form(name, fused):
    result = doctor.compare_kernel(name, fused)
    assert result.passed, result


def test_training_step_equals_the_portable_one(fused):
    result = doctor.compare_training_step(fused)
    assert result.passed, result
