#!/usr/bin/env bash
# Installs into .venv and runs the quick tests. Arguments go to pytest: `-m slow` runs the others.
set -euo pipefail
source "$(dirname "$0")/env.sh"
enter_environment dev
cd "$root"
# Compiling takes one core, so two workers run side by side.
exec pytest -m "not slow" -n 2 --dist loadgroup "$@"
