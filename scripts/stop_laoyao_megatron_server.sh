#!/usr/bin/env bash
# Runs `laoyao serve --stop`, which drains and stops the server that was started on PORT.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_server_arguments "$@"
if should_use_container && ! is_dry_run; then
    exec "$ENGINE" stop "laoyao-serve-$PORT"
fi
run_laoyao_directly serve --stop --port "$PORT"
