#!/usr/bin/env bash
# Installs into .venv and runs the demo. Arguments go to `mindone-opensora demo`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
enter_environment
exec mindone-opensora demo "$@"
