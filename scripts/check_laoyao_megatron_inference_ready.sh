#!/usr/bin/env bash
# Runs `laoyao serve --check [MODEL]`, which validates the checkpoint, the tokenizer, the memory and the port.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_server_arguments "$@"
if should_use_container; then
    mount_path "$MODEL" readonly
    mount_argument_paths readonly "$MODEL" "${ARGUMENTS[@]}"
    CONTAINER_OPTIONS+=(--network host)
    run_container '' /tmp serve "$MODEL" --check --port "$PORT" "${ARGUMENTS[@]}"
else
    run_laoyao_directly serve "$MODEL" --check --port "$PORT" "${ARGUMENTS[@]}"
fi
