import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.old_options import ROOT

pytestmark = pytest.mark.slow


def test_a_wheel_holds_the_configs_and_finds_them_by_name(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("mindone_opensora", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    shutil.rmtree(source)

    assert len(list(installed.rglob("*.yaml"))) == len(list(ROOT.glob("configs/*/*.yaml")))
    (installed / "mindone_opensora/config/shipped/opensora-v1-2/base.yaml").write_text("config_version: 1\nseed: 77\n")
    command = [sys.executable, "-m", "mindone_opensora", "train", "-c", "opensora-v1-2/stage2", "--print_config"]
    assert "seed: 77" in subprocess.run(command, cwd=installed, capture_output=True, text=True, check=True).stdout
