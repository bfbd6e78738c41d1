#!/usr/bin/env bash
# Creates the virtual environment, and runs `laoyao demo`.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

bash "$ROOT/scripts/setup.sh"
exec "$ROOT/.venv/bin/laoyao" demo "$@"
