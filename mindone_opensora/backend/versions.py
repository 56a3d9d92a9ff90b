"""Which CANN is installed, and whether this MindSpore was built for it."""

import os
import re
from pathlib import Path

import mindspore as ms


def cann_version() -> str | None:
    """The version in the folder that CANN's set_env.sh names."""
    path = Path(os.environ.get("ASCEND_HOME_PATH", ""), "compiler", "version.info")
    found = re.search(r"(?m)^Version=(\S+)", path.read_text(errors="replace")) if path.is_file() else None
    return found[1] if found else None


def supported_cann_versions() -> list[str]:
    """The major.minor versions that MindSpore's own start-up check accepts."""
    source = (Path(ms.__file__).parent / "run_check" / "_check_version.py").read_text()
    listed = re.search(r"class AscendEnvChecker.*?self\.version = \[(.*?)\]", source, re.DOTALL)
    return re.findall(r"\d+\.\d+", listed[1]) if listed else []
