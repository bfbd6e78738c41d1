#!/usr/bin/env bash
# Runs `laoyao doctor` with the same variables, user and container options as resume_pretrain.sh. See docs/runbook.md.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_dry_run_flag "$@"
collect_run_arguments
if should_use_container; then
    add_run_options
    mount_cache_directory
    run_container '' /tmp doctor "${RUN_ARGUMENTS[@]}"
else
    run_laoyao_directly doctor "${RUN_ARGUMENTS[@]}"
fi
