"""Which device the demo's stages ask for. The stages themselves run in tests/end_to_end/test_demo.py."""

import pytest

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.demo import demo


@pytest.mark.parametrize(("flags", "target"), [("", "CPU"), ("--device_target Ascend", "Ascend")])
def test_every_stage_takes_the_cpu_unless_the_card_is_asked_for(script, monkeypatch, tmp_path, flags, target):
    asked = []

    def note(config):
        asked.append(config.runtime.device_target)

    def stop(config):
        note(config)
        raise KeyboardInterrupt

    monkeypatch.setattr(device, "start", lambda runtime: None)
    monkeypatch.setattr(demo, "write_dataset", lambda folder, clips: folder)
    monkeypatch.setattr(demo, "_train", note)
    monkeypatch.setattr(demo, "_export_vae", lambda run, folder, rng: 30.0)
    monkeypatch.setattr(demo.cache, "cache", note)
    monkeypatch.setattr(demo.sample, "sample", stop)
    script("demo", flags, "--output_path", tmp_path, status=130)
    assert asked == [target] * 5


def test_a_device_that_cannot_be_used_stops_the_demo_before_it_writes(script, monkeypatch, tmp_path):
    def refuse(runtime):
        raise UserError(f"MindSpore cannot use the device {runtime.device_target}.")

    monkeypatch.setattr(device, "start", refuse)
    for target, message in (("Ascend", "cannot use the device Ascend"), ("GPU", "invalid choice")):
        assert message in script("demo", f"--device_target {target} --output_path", tmp_path, status=2).err
    assert list(tmp_path.iterdir()) == []
