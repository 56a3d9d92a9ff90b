"""Which code and CANN are installed, whether this MindSpore was built for that CANN, and what its compiler lacks."""

import os
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import mindspore as ms

from mindone_opensora.base.files import file_digest, value_digest

CANN_MODULES = {"tbe", "te", "te_fusion"}  # its compiler, which set_env.sh puts on PYTHONPATH
# What that compiler imports and CANN does not bring, by module. MindSpore itself brings NumPy and protobuf.
_COMPILER_NEEDS = {name: name for name in ("decorator", "sympy", "cffi", "psutil", "scipy")}
_COMPILER_NEEDS |= {"attr": "attrs", "absl": "absl-py", "yaml": "pyyaml"}
# MindSpore reads the first. CANN 9 describes each of its components under share/info.
_VERSION_FILES = ("compiler/version.info", "share/info/runtime/version.info")


def _version_in(path: Path) -> str | None:
    found = re.search(r"(?mi)^\w*version=([\w.-]+)", path.read_text(errors="replace")) if path.is_file() else None
    return found[1] if found else None


def cann_version() -> str | None:
    """The version in the folder that CANN's set_env.sh names."""
    home = os.environ.get("ASCEND_HOME_PATH")
    return next(filter(None, (_version_in(Path(home, name)) for name in _VERSION_FILES)), None) if home else None


def driver_version() -> str | None:
    return _version_in(Path("/usr/local/Ascend/driver/version.info"))


def source_digest() -> str:
    """Of this package's code, which may change without its version."""
    return value_digest([file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def matching_cann_version() -> str:
    """The major.minor version that compiled the kernels in MindSpore's wheel."""
    built = _version_in(Path(ms.__file__).parent / "lib/plugin/ascend/custom_ascendc_910b/version.info")
    return ".".join(built.split(".")[:2]) if built else supported_cann_versions()[-1]


def packages_to_install(further_modules: Iterable[str] = ()) -> list[str]:
    """The packages of CANN's compiler that are missing, and those of modules that it has asked for in vain."""
    missing = [module for module in _COMPILER_NEEDS if not find_spec(module)]
    return list(dict.fromkeys(_COMPILER_NEEDS.get(module, module) for module in (*missing, *further_modules)))


def supported_cann_versions() -> list[str]:
    """The major.minor versions that MindSpore's own start-up check accepts."""
    source = (Path(ms.__file__).parent / "run_check" / "_check_version.py").read_text()
    listed = re.search(r"class AscendEnvChecker.*?self\.version = \[(.*?)\]", source, re.DOTALL)
    return re.findall(r"\d+\.\d+", listed[1]) if listed else []
