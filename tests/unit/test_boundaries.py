"""Rules of the architecture that import contracts cannot see."""

import re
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


@pytest.mark.parametrize("package", ["training", "sampling", "planning"])
def test_shared_features_are_handed_a_familys_objects(package):
    assert package not in packages_that_mention(r"mindone_opensora\.families")


def test_the_loop_is_short():
    assert len((PACKAGE / "training" / "loop.py").read_text().splitlines()) < 300
