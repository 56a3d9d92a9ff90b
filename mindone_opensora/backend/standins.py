"""Empty libraries in place of CANN's, with which MindSpore's Ascend back end loads and simulates without a card.

MindSpore does not support this. It is known to work with the x86-64 wheels of the versions below.
"""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from mindone_opensora.base.errors import UserError

MINDSPORE_VERSIONS = ("2.7.1", "2.8.0", "2.9.0", "2.10.0")
_DRY_RUN = "The dry run"
LIBRARY = "libascendcl.so"
EMPTY_MARKER = "EMPTY_STAND_INS"
VIRTUAL_CARD_MARKER = "VIRTUAL_CARD"  # beside the stand-ins that compute, which tools/virtual_card builds
_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ascend_hal", "c_sec", "ge_runner", "graph", "hccl"),
    *("msprofiler", "nnopbase", "opapi", "platform", "profapi", "runtime"),
    # Only MindSpore's older versions link against these.
    *("acl_dvpp_mpi", "acl_dvpp_op", "aoe_executor", "cann_kb", "compress", "error_manager", "host_cpu_engine"),
    *("opskernel", "opt_feature", "slice"),
)
# The beginnings of further functions that MindSpore 2.7 links against.
_OLDER_PREFIXES = ("Hccl[A-Z]", "mmGetTid", "_ZN3Adx", r"_Z\d+(?:CheckLogLevel|Dlog)")
_PLUGINS = (
    *("libmindspore_ascend.so.2", "libmindspore_ops_ascend.so", "ascend/libmindspore_ascend_res_manager.so"),
    *("ascend/libd_collective.so", "ascend/**/libshmem.so"),
)
# Nearly every function may return 0, for success. These need more, or the caller crashes.
_SPECIAL_BODIES = {
    # Objects with a virtual table and then a shared pointer, which must be null when it is destroyed.
    r"_ZN2ge(8OperatorC\d|15OperatorFactory14Create)": "self[1] = 0; self[2] = 0; return (long) self;",
    # Objects that begin with the shared pointer.
    r"_ZN2ge\d+(Shape|Tensor|TensorDesc)C\d": "self[0] = 0; self[1] = 0; return 0;",
    # After a success the fusion pass would parse a version that was never written.
    r"aclsysGetCANNVersion$": "return 1;",
    r"aclrtGetSocName$": 'return (long) "Ascend910B1";',
    r"aclCreate": "static long object[64]; return (long) object;",
}
SUPPORT_CODE = """
#include <cstdlib>
#include <map>
#include <memory>
#include <string>

// The fusion pass writes its longer programs, such as a sum over all blocks, into this memory.
#ifndef HAS_HOST_MEMORY
extern "C" int aclrtMallocHost(void **block, size_t size) { return (*block = malloc(size)) == nullptr; }
extern "C" int aclrtFreeHost(void *block) {
  free(block);
  return 0;
}
#endif

namespace ge {
class AscendString {
 public:
  AscendString(const char *text);
  const char *GetString() const;

 private:
  std::shared_ptr<std::string> text_;
};
AscendString::AscendString(const char *text) : text_(new std::string(text == nullptr ? "" : text)) {}
const char *AscendString::GetString() const { return text_ == nullptr ? "" : text_->c_str(); }

class StatusFactory {
 public:
  static StatusFactory *Instance();

 private:
  std::map<unsigned, std::string> descriptions_;
};
StatusFactory *StatusFactory::Instance() {
  static StatusFactory only;
  return &only;
}
}
"""


def on_library_path(marker: str) -> str | None:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return next((folder for folder in folders if folder and Path(folder, marker).exists()), None)


def obstacle(user: str = _DRY_RUN) -> str | None:
    """Why stand-ins cannot be built on this machine, if they cannot. Those that compute suit the newest wheel alone."""
    versions = MINDSPORE_VERSIONS if user == _DRY_RUN else MINDSPORE_VERSIONS[-1:]
    if metadata.version("mindspore") not in versions or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"{user} needs MindSpore {' or '.join(versions)} on x86-64 Linux."
    missing = [tool for tool in ("gcc", "g++", "nm") if not shutil.which(tool)]
    return f"{user} needs {', '.join(missing)}." if missing else None


def wanted_symbols(*more_prefixes: str) -> set[str]:
    """The functions of CANN that MindSpore's Ascend plugins use."""
    prefixes = "|".join(("acl", "rt[A-Z]", *more_prefixes))
    plugins = Path(str(metadata.distribution("mindspore").locate_file("mindspore/lib/plugin")))
    symbols: set[str] = set()
    for plugin in (path for pattern in _PLUGINS for path in plugins.glob(pattern)):
        linked = subprocess.run(["nm", "--dynamic", "--undefined-only", plugin], capture_output=True, check=True)
        symbols.update(re.findall(rf" ((?:_ZNK?2ge|hal[A-Z]|{prefixes})\w*)", linked.stdout.decode()))
        # Others are found with dlsym, so they appear only as C strings.
        looked_up = re.findall(rf"\0((?:Msprof|{prefixes})\w+)(?=\0)".encode(), plugin.read_bytes())
        symbols.update(map(bytes.decode, looked_up))
    return symbols | {f"{name}GetWorkspaceSize" for name in symbols if name.startswith("aclnn")}


def empty_definition(symbol: str) -> str:
    body = next((body for pattern, body in _SPECIAL_BODIES.items() if re.match(pattern, symbol)), "return 0;")
    return f"__attribute__((weak)) long {symbol}(long *self) {{ {body} }}\n"


def link_other_names(folder: Path) -> None:
    """One library stands in for all of CANN's."""
    for name in _LIBRARIES:
        (folder / f"lib{name}.so").symlink_to(LIBRARY)


def build(root: Path) -> Path:
    """Return the folder for LD_LIBRARY_PATH. MindSpore expects it to end in latest/lib64."""
    if reason := obstacle():
        raise UserError(reason, "Run it on such a machine; it needs no card.")
    folder = root / "latest" / "lib64"
    folder.mkdir(parents=True)
    (folder / EMPTY_MARKER).touch()
    (folder / "functions.c").write_text("".join(map(empty_definition, sorted(wanted_symbols(*_OLDER_PREFIXES)))))
    (folder / "classes.cc").write_text(SUPPORT_CODE)
    subprocess.run(["gcc", "-w", "-fPIC", "-c", "functions.c"], cwd=folder, check=True)
    link = ["g++", "-D_GLIBCXX_USE_CXX11_ABI=0", "-fPIC", "-shared", "functions.o", "classes.cc"]
    subprocess.run([*link, "-o", LIBRARY], cwd=folder, check=True)
    link_other_names(folder)
    return folder
