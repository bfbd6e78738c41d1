#!/usr/bin/env bash
# Runs `laoyao query PROMPT`, which sends the prompt to the server on PORT.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_server_arguments --port "${PORT:-5000}" "$@"
if should_use_container && ! is_dry_run; then
    exec "$ENGINE" exec "laoyao-serve-$PORT" python3 -P -m laoyao query --port "$PORT" "${ARGUMENTS[@]}"
fi
run_laoyao_directly query --port "$PORT" "${ARGUMENTS[@]}"
