"""Reads the examples of the manual."""

import re
import shlex
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def examples(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def walkthrough(place):
    """The commands for the CPU or the NPU. Each block's first line says where it runs."""
    blocks = [block for language, block in examples("docs/walkthrough.md") if language == "bash"]
    assert all(block.startswith(("# CPU", "# NPU")) for block in blocks)
    return [words for block in blocks if place in block.partition("\n")[0] for words in commands(block)]


def write_walkthrough_files(folder):
    """Its YAML blocks, each under the name in its first line."""
    for language, block in examples("docs/walkthrough.md"):
        if language == "yaml":
            (folder / block.split()[1]).write_text(block)
