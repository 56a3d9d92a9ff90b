"""Rules of the architecture that import contracts cannot see."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "mindone_opensora"


def packages_that_mention(pattern):
    """The tables that translate old configs count as config."""
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {"config" if path.parts[:3] == ("cli", "legacy", "tables") else path.parts[0] for path in paths}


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


def test_no_job_or_trainer_branches_on_a_family():
    test = r"isinstance\([^)]*(STDiT|OpenSora|CogVideo|Causal|Autoencoder)|\.family (==|!=|in|not in) "
    assert packages_that_mention(test) <= {"recipes", "config"}
    assert "recipes" in packages_that_mention(test)


def test_the_loop_is_short_and_knows_recipes_only_by_their_protocol():
    source = "".join(path.read_text() for path in (PACKAGE / "training").glob("*.py"))
    assert set(re.findall(r"mindone_opensora\.recipes[.\w]*", source)) == {"mindone_opensora.training.recipe"}
    assert len((PACKAGE / "training" / "loop.py").read_text().splitlines()) < 300
