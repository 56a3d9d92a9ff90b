import json
import subprocess
import sys

import pytest

from mindone_opensora import read_clip
from mindone_opensora.jobs.demo_clips import PROMPTS, judge


@pytest.mark.slow
def test_the_demo_learns_to_follow_its_prompts(tmp_path):
    subprocess.run([sys.executable, "-m", "mindone_opensora", "demo", "--output_path", "out"], cwd=tmp_path, check=True)
    output = tmp_path / "out"
    report = json.loads((output / "report.json").read_text())
    seen = [judge(read_clip(output / sample["file"])) for sample in report["samples"]]
    wanted = [PROMPTS[sample["prompt"]] for sample in report["samples"]]
    assert len(seen) >= 48 and set(wanted) == set(PROMPTS.values())
    assert report["prompt_accuracy"] == sum(map(tuple.__eq__, wanted, (found or () for found in seen))) / len(seen)
    assert report["prompt_accuracy"] >= 0.8
    assert all(read_clip(output / name).std() > 0 for name in ("contact_sheet.png", "loss.png"))
    assert list(tmp_path.iterdir()) == [output]
