#!/usr/bin/env bash
# Runs any `laoyao` command, such as export or eval, in the image. It mounts the working directory and each path argument.
set -euo pipefail
# shellcheck source=scripts/container.sh
source "$(dirname "${BASH_SOURCE[0]}")/container.sh"

parse_dry_run_flag "$@"
if ((${#ARGUMENTS[@]} == 0)); then
    exit_with_error "name a command, such as: run_in_container.sh export --checkpoint-dir RUN --output-dir DIRECTORY"
fi
if ! should_use_container; then
    run_laoyao_directly "${ARGUMENTS[@]}"
    exit
fi

mount_path "$(pwd -P)" writable
mount_argument_paths writable "${ARGUMENTS[@]}"
previous_argument=''
for argument in "${ARGUMENTS[@]}"; do
    case $previous_argument in
        --out | --out-dir | --output-dir | --run-dir) mount_output_parent "$argument" ;;
    esac
    case $argument in
        --out=* | --out-dir=* | --output-dir=* | --run-dir=*) mount_output_parent "${argument#*=}" ;;
    esac
    previous_argument=$argument
done
mount_cache_directory
run_container '' /tmp "${ARGUMENTS[@]}"
