#!/usr/bin/env bash
# Downloads into wheels/ the packages that scripts/gpu_check.sh needs on an offline host with torch and transformers.
# TE_ARCHIVE is the path of a build of Transformer Engine for that host. See docs/gpu_check.md.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

output_directory=${1:-$ROOT/wheels}
rm -f "$output_directory"/{,newest/,oldest/}*.whl "$output_directory/transformer-engine.tar"
platform_options=(--platform=manylinux{_2_39,_2_28,_2_27,_2_24,_2_17,2014}_x86_64)
download_command=("$PYTHON" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 "${platform_options[@]}")
"${download_command[@]}" --dest "$output_directory" --constraint "$ROOT/requirements/runtime.txt" \
    --requirement "$ROOT/requirements/gpu-host.txt"
"${download_command[@]}" --dest "$output_directory/newest" --constraint "$ROOT/requirements/runtime.txt" \
    megatron-core megatron-bridge==0.8.0 --requirement "$ROOT/requirements/nvrx-newest.txt"
mapfile -t oldest_megatron < <(grep '^megatron' "$ROOT/requirements/oldest.txt")
"${download_command[@]}" --dest "$output_directory/oldest" "${oldest_megatron[@]}" \
    --requirement "$ROOT/requirements/nvrx-oldest.txt"
if [[ -n ${TE_ARCHIVE:-} ]]; then
    cp --no-preserve=mode -- "$TE_ARCHIVE" "$output_directory/transformer-engine.tar"
fi
du -sh "$output_directory"
