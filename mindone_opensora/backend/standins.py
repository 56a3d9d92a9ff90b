"""Empty libraries in place of CANN's, with which MindSpore's Ascend back end loads and simulates without a card.

MindSpore does not support this. It is known to work with the x86-64 wheel of version 2.10.0.
"""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from mindone_opensora.base.errors import UserError

MINDSPORE_VERSION = "2.10.0"
_MARKER = "EMPTY_STAND_INS"
_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ascend_hal", "c_sec", "ge_runner", "graph", "hccl"),
    *("msprofiler", "nnopbase", "opapi", "platform", "profapi", "runtime"),
)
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
    r"aclCreate": "static long object[64]; return (long) object;",
}
_CLASSES = """
#include <cstdlib>
#include <map>
#include <memory>
#include <string>

extern "C" const char *aclrtGetSocName() { return "Ascend910B1"; }

// The fusion pass writes its longer programs, such as a sum over all blocks, into this memory.
extern "C" int aclrtMallocHost(void **block, size_t size) { return (*block = malloc(size)) == nullptr; }
extern "C" int aclrtFreeHost(void *block) {
  free(block);
  return 0;
}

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


def on_library_path() -> str | None:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return next((folder for folder in folders if folder and Path(folder, _MARKER).exists()), None)


def obstacle() -> str | None:
    """Why stand-ins cannot be built on this machine, if they cannot."""
    if metadata.version("mindspore") != MINDSPORE_VERSION or (platform.system(), platform.machine()) != (
        "Linux",
        "x86_64",
    ):
        return f"The dry run needs MindSpore {MINDSPORE_VERSION} on x86-64 Linux."
    missing = [tool for tool in ("gcc", "g++", "nm") if not shutil.which(tool)]
    return f"The dry run needs {', '.join(missing)}." if missing else None


def _wanted_symbols() -> set[str]:
    plugins = Path(str(metadata.distribution("mindspore").locate_file("mindspore/lib/plugin")))
    symbols: set[str] = set()
    for plugin in (path for pattern in _PLUGINS for path in plugins.glob(pattern)):
        linked = subprocess.run(["nm", "--dynamic", "--undefined-only", plugin], capture_output=True, check=True)
        symbols.update(re.findall(r" ((?:_ZNK?2ge|acl|rt[A-Z]|hal[A-Z])\w*)", linked.stdout.decode()))
        # Others are found with dlsym, so they appear only as C strings.
        symbols.update(map(bytes.decode, re.findall(rb"\0((?:acl|rt[A-Z]|Msprof)\w+)(?=\0)", plugin.read_bytes())))
    return symbols | {f"{name}GetWorkspaceSize" for name in symbols if name.startswith("aclnn")}


def _definition(symbol: str) -> str:
    body = next((body for pattern, body in _SPECIAL_BODIES.items() if re.match(pattern, symbol)), "return 0;")
    return f"__attribute__((weak)) long {symbol}(long *self) {{ {body} }}\n"


def build(root: Path) -> Path:
    """Return the folder for LD_LIBRARY_PATH. MindSpore expects it to end in latest/lib64."""
    if reason := obstacle():
        raise UserError(reason, "Run it on such a machine; it needs no card.")
    folder = root / "latest" / "lib64"
    folder.mkdir(parents=True)
    (folder / _MARKER).touch()
    (folder / "functions.c").write_text("".join(map(_definition, sorted(_wanted_symbols()))))
    (folder / "classes.cc").write_text(_CLASSES)
    subprocess.run(["gcc", "-w", "-fPIC", "-c", "functions.c"], cwd=folder, check=True)
    link = ["g++", "-D_GLIBCXX_USE_CXX11_ABI=0", "-fPIC", "-shared", "functions.o", "classes.cc"]
    subprocess.run([*link, "-o", "libascendcl.so"], cwd=folder, check=True)
    for name in _LIBRARIES:
        (folder / f"lib{name}.so").symlink_to("libascendcl.so")
    return folder
