#!/usr/bin/env bash
# Runs `laoyao serve [MODEL]`, in a new container or directly. See docs/serving.md.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_server_arguments "$@"
if should_use_container; then
    mount_path "$MODEL" readonly
    mount_argument_paths readonly "$MODEL" "${ARGUMENTS[@]}"
    CONTAINER_OPTIONS+=(--network host) # the server binds the host's loopback interface
    run_container "laoyao-serve-$PORT" /tmp serve "$MODEL" --port "$PORT" "${ARGUMENTS[@]}"
else
    run_laoyao_directly serve "$MODEL" --port "$PORT" "${ARGUMENTS[@]}"
fi
