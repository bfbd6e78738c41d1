#!/usr/bin/env bash
# Starts or resumes a run from RECIPE, DATA, RUN_DIR, HELDOUT, NPROC and key=value overrides. See docs/runbook.md.
# CHECK=1 prints the planned changes to the run and makes none. --dry-run prints the container engine's command.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_dry_run_flag "$@"
collect_run_arguments
if [[ -n ${HELDOUT:-} ]]; then
    RUN_ARGUMENTS+=(--heldout "$(realpath -m -- "$HELDOUT")")
fi
case ${CHECK:-0} in
    1 | [Tt]rue | [Yy]es) check_options=(--dry-run) ;;
    0 | [Ff]alse | [Nn]o) check_options=() ;;
    *) exit_with_error "CHECK must be 0 or 1, not '$CHECK'" ;;
esac

if ! should_use_container; then
    run_laoyao_directly train "${RUN_ARGUMENTS[@]}" "${check_options[@]}"
elif ((${#check_options[@]} > 0)); then
    add_run_options
    run_container '' /tmp train "${RUN_ARGUMENTS[@]}" "${check_options[@]}"
else
    if ! is_dry_run && ! mkdir -p "$RUN_DIR/.home" 2>/dev/null; then
        exit_with_error "user $(id -u) cannot write to $RUN_DIR; run: $(print_command sudo chown -R "$(id -u):$(id -g)" "$RUN_DIR")"
    fi
    add_run_options
    mount_cache_directory
    # The checksum distinguishes run directories that have the same base name.
    run_name=$(basename "$RUN_DIR")
    path_checksum=$(cksum <<<"$RUN_DIR" | cut -d' ' -f1)
    container_name=${CONTAINER_NAME:-laoyao-${run_name//[^a-zA-Z0-9_.-]/-}-$path_checksum}
    run_container "$container_name" "$RUN_DIR/.home" train "${RUN_ARGUMENTS[@]}"
    if ! is_dry_run; then
        echo "To save a checkpoint and stop, run: $ENGINE stop $container_name"
    fi
fi
