#!/usr/bin/env bash
# Builds docker/nemo as IMAGE. NEMO_TAG or BASE_IMAGE selects the base image, and FLASH_ATTN_4=1 adds flash-attn 4.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_dry_run_flag "$@"
command=(
    "$ENGINE" build --file "$ROOT/docker/nemo/Dockerfile" --tag "$IMAGE"
    --build-arg "BASE_IMAGE=${BASE_IMAGE:-nvcr.io/nvidia/nemo:${NEMO_TAG:-26.06}}"
    --build-arg "FLASH_ATTN_4=${FLASH_ATTN_4:-0}" "${ARGUMENTS[@]}" "$ROOT"
)
if is_dry_run; then
    print_command "${command[@]}"
else
    require_engine
    exec "${command[@]}"
fi
