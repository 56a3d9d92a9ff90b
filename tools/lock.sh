#!/usr/bin/env bash
# Writes constraints.txt from pyproject.toml. It needs uv, and keeps the present versions unless given `--upgrade`.
# Most Ascend hosts have aarch64 processors. This command checks that every dependency has a wheel for them:
#   uv pip compile pyproject.toml --python-version 3.11 --python-platform aarch64-manylinux_2_28 --only-binary :all:
set -euo pipefail
cd "$(dirname "$0")/.."
# MindSpore must match the host's CANN, and PyTorch's build its processor, so neither is pinned here.
uv pip compile pyproject.toml --all-extras --universal --python-version 3.10 --no-annotate --quiet \
  --no-emit-package mindspore --excludes <(echo torch) \
  --custom-compile-command tools/lock.sh --output-file constraints.txt "$@"
