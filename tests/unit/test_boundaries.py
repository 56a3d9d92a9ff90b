"""Rules of the architecture that import contracts cannot see."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "mindone_opensora"


def packages_that_mention(pattern):
    return {
        path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())
    }


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"set_device\(|get_current_device|flash_attention_score|ops\.rms_norm|ms\.runtime\.", "backend"),
        (r"ops\.(AllReduce|AllGather|ReduceScatter|AlltoAll|Broadcast)\(", "parallel"),
        (r"(?m)^\s*(import|from) av\b", "media"),
    ],
)
def test_only_one_package_may_use(pattern, home):
    assert packages_that_mention(pattern) == {home}


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("opensora", r"open-sora(?!-plan)|opensora[-.](v1|vae)|families\.opensora|stdit"),
        ("cogvideox", r"cogvideo"),
        ("wan", r"\bwan(?![td])|wan2"),
        ("causal_vae", r"causal.?vae|open-sora-plan"),
    ],
)
def test_a_family_is_named_only_in_its_folder_the_registry_and_the_legacy_tables(folder, names):
    texts = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    naming = {path for path, text in texts.items() if re.search(names, f"{path} {text}", re.IGNORECASE)}
    allowed = (f"families/{folder}/", "families/__init__.py", "cli/legacy/tables/")
    assert naming and not {path for path in naming if not path.startswith(allowed)}


@pytest.mark.parametrize("package", ["config", "training", "sampling", "planning", "conditioning", "diffusion"])
def test_shared_features_are_handed_a_familys_objects(package):
    assert package not in packages_that_mention(r"mindone_opensora\.families")


def test_the_loop_is_short():
    assert len((PACKAGE / "training" / "loop.py").read_text().splitlines()) < 300


def test_only_conditions_and_families_know_how_a_video_starts():
    assert packages_that_mention(r"(?i)first.?frame|start.?(image|file)") == {"conditioning", "families"}


def test_reading_a_schema_imports_no_family():
    program = "import sys, mindone_opensora.config.load; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "mindone_opensora.config.schema" in modules
    assert not [name for name in modules if name.startswith("mindone_opensora.families.")]
