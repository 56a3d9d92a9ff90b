"""Builds a folder that stands in for a CANN installation, once for each version of the sources."""

import fcntl
import re
import shutil
import subprocess
from pathlib import Path

from mindone_opensora.backend import standins
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, value_digest

CANN_VERSION = "8.5.0"
PYTHON_FOLDER = "opp/built-in/op_impl/ai_core/tbe"  # MindSpore expects this on PYTHONPATH
_NATIVE = Path(__file__).with_name("native")

# These configure or clean up, and a card that finishes all work at once has nothing to do for them.
# Any other function that the native code does not define fails, and names itself.
_NOTHING_TO_DO = re.compile(
    r"""aclInit|aclFinalize|aclnnInit|aclnnFinalize|aclSetCompileopt|aclopSetCompileFlag|aclSetTensor(DescName|Shape)
    |aclrt(Destroy\w+|Reset(Device|Event)|SubscribeReport|Allocator\w+)
    |aclrt(SetCurrentContext|SetOp\w+|SetStreamFailureMode|SetExceptionInfoCallback|GetLastError)
    |acltdt(Destroy|Stop|Clean)Channel|acltdtDestroyDataset
    |Hccl(CommDestroy|GetCommConfigCapability)|MsprofRegisterCallback|aclsysGetCANNVersion|_Z\w+""",
    re.VERBOSE,
)
_SCRATCH_MEMORY = ("InitHugeMemThreadLocal", "UnInitHugeMemThreadLocal", "ReleaseHugeMem")  # on the host
# MindSpore reads CANN's version from all three. Finding `te`, it would also load operators that need the real one.
_VERSION_FILES = {
    "compiler/version.info": f"Version={CANN_VERSION}\n",
    f"{PYTHON_FOLDER}/hccl/sys_version.py": f'__sys_version__ = "{CANN_VERSION}"\n',
    f"{PYTHON_FOLDER}/te/version.py": (
        f'import sys\n\nversion = "{CANN_VERSION}"\n'
        'sys.modules.setdefault("mindspore.ops._op_impl._custom_op", sys.modules[__name__])\n'
    ),
}


def _default_definition(symbol: str) -> str:
    if _NOTHING_TO_DO.fullmatch(symbol) or symbol in _SCRATCH_MEMORY:
        return standins.empty_definition(symbol)
    return f'__attribute__((weak)) int {symbol}() {{ return virtual_card_lacks("{symbol}"); }}\n'


def _compile(folder: Path) -> None:
    symbols = standins.wanted_symbols(r"Hccl[A-Z]") | set(_SCRATCH_MEMORY)
    operators = {name.removesuffix("GetWorkspaceSize") for name in symbols if re.match(r"aclnn[A-Z]", name)}
    operators -= {"aclnnInit", "aclnnFinalize"}
    others = sorted(name for name in symbols if name.removesuffix("GetWorkspaceSize") not in operators)
    (folder / "operators.inc").write_text("".join(f"ACLNN({name})\n" for name in sorted(operators)))
    defaults = "".join(map(_default_definition, others))
    (folder / "defaults.c").write_text(f"int virtual_card_lacks(const char *);\n{defaults}")
    (folder / "classes.cc").write_text(standins.SUPPORT_CODE)
    subprocess.run(["gcc", "-w", "-fPIC", "-c", "defaults.c"], cwd=folder, check=True)
    sources = [*sorted(map(str, _NATIVE.glob("*.cc"))), "classes.cc", "defaults.o"]
    options = ["-std=c++17", "-Wall", "-D_GLIBCXX_USE_CXX11_ABI=0", "-fPIC", "-shared", "-Wl,-z,nodelete", "-I."]
    options.append("-DHAS_HOST_MEMORY")
    subprocess.run(["g++", *options, *sources, "-o", standins.LIBRARY], cwd=folder, check=True)
    standins.link_other_names(folder)


def _install(home: Path) -> None:
    for name, text in _VERSION_FILES.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    (home / "lib64").mkdir()
    _compile(home / "lib64")
    (home / "lib64" / standins.VIRTUAL_CARD_MARKER).touch()  # last, so that it also marks a whole build


def build() -> Path:
    """Returns what ASCEND_HOME_PATH would name."""
    if reason := standins.obstacle("The virtual card"):
        raise UserError(reason, "Run it on such a machine; it needs no card.")
    sources = [*sorted(_NATIVE.iterdir()), Path(__file__), Path(standins.__file__)]
    root = Path(__file__).resolve().parents[2] / "build" / "virtual_card"
    home = root / value_digest([file_digest(path) for path in sources])[:16] / "latest"
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "lib64" / standins.VIRTUAL_CARD_MARKER).exists():
            shutil.rmtree(home, ignore_errors=True)
            _install(home)
    return home
