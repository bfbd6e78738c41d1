#!/usr/bin/env bash
# Runs `laoyao tokenize` with the given arguments.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

run_laoyao_directly tokenize "$@"
