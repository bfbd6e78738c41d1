#!/usr/bin/env bash
# Checks numerics, saving, resuming and inference on one GPU, and benchmarks the 2B model. It needs no network, and
# writes a JSON report to OUT. See docs/gpu_check.md.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

# install_wheels WHEEL_DIRECTORY TARGET_DIRECTORY
install_wheels() {
    local wheel_directory=$1 target_directory=$2
    "$PYTHON" -m pip install --quiet --no-index --no-deps --no-compile --root-user-action ignore \
        --platform manylinux_2_39_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        --target "$target_directory" "$wheel_directory"/*.whl
}

# extract_transformer_engine ARCHIVE SITE_DIRECTORY
# Apex's extension gets a separate directory, so that Transformer Engine can be tested with and without it.
extract_transformer_engine() {
    local archive=$1 site=$2
    mkdir "$site/te" "$site/apex"
    tar --extract --file "$archive" --directory "$site/te"
    find "$site/te" -maxdepth 1 -name 'fused_weight_gradient_mlp_cuda*' -exec mv {} "$site/apex" \;
}

export PYTHONPATH=$ROOT/src:$ROOT/tools${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1
wheels=${WHEELS:-$ROOT/wheels}
options=(--out "${OUT:-$ROOT/gpu-check}")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export LAOYAO_CACHE_DIR=${LAOYAO_CACHE_DIR:-$site/cache} # so that the check does not reuse a tuning by default
if compgen -G "$wheels/*.whl" >/dev/null; then
    install_wheels "$wheels" "$site/common" &
    process_ids=($!)
    for release in newest oldest; do
        install_wheels "$wheels/$release" "$site/$release" &
        process_ids+=($!)
    done
    if [[ -f $wheels/transformer-engine.tar ]]; then
        extract_transformer_engine "$wheels/transformer-engine.tar" "$site"
    fi
    for process_id in "${process_ids[@]}"; do
        wait "$process_id"
    done
    PYTHONPATH=$site/common:$PYTHONPATH
    options+=(--site "$site")
fi
"$PYTHON" -P -m gpu_check "${options[@]}" "$@"
