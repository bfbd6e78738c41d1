#!/usr/bin/env bash
# Creates .venv with the pinned versions, and installs uv and Python if needed. The argument "dev" adds the test
# dependencies.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

cd "$ROOT"
requirement_files=(requirements/runtime.txt)
if [[ ${1:-} == dev ]]; then
    requirement_files+=(requirements/dev.txt)
fi
input_files=("${requirement_files[@]}" requirements/{oldest,nvrx-*}.txt pyproject.toml src/laoyao/pins/*)
stamp_file=.venv/.installed-$(cat "${input_files[@]}" | cksum | cut -d' ' -f1)
if [[ -e $stamp_file ]]; then
    exit 0
fi

# uv is called by its real path, because a pyenv shim of that name may belong to another Python.
uv=$ROOT/.tools/uv/bin/uv
if [[ ! -x $uv ]]; then
    echo "Installing uv" >&2
    cd / # inside the checkout, pyenv starts only the Python that .python-version names
    if python3 -m pip --version >/dev/null 2>&1; then
        pip=(python3 -m pip)
    else
        python3 -m venv "$ROOT/.tools/pip" ||
            exit_with_error "Python has neither pip nor venv; install one, such as Debian's python3-venv"
        pip=("$ROOT/.tools/pip/bin/python" -m pip)
    fi
    "${pip[@]}" install --quiet --upgrade --target "$ROOT/.tools/uv" --requirement "$ROOT/requirements/uv.txt"
    cd "$ROOT"
fi

if [[ ! -x .venv/bin/python ]]; then
    python=$(<.python-version)
    for pyenv_python in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$python"*/bin/python; do
        if [[ -x $pyenv_python ]]; then
            python=$pyenv_python
        fi
    done
    "$uv" venv --quiet --python "$python" .venv
fi

echo "Installing into .venv; the first installation downloads about 3 GB" >&2
install_command=("$uv" pip install --quiet --python .venv --compile-bytecode --no-deps)
"${install_command[@]}" "${requirement_files[@]/#/--requirement=}" --editable .
"${install_command[@]}" --require-hashes --requirement src/laoyao/pins/bridge-for-core-0.21.txt
if [[ ${1:-} == dev ]]; then
    # The Megatron releases of the NeMo 26.06 image, and the oldest supported transformers.
    "${install_command[@]}" --target .tools/oldest --requirement requirements/oldest.txt
    # The wheels of nvidia-resiliency-ext (NVRx) require glibc 2.39, but its checkpoint writer is pure Python.
    for release in oldest newest; do
        "${install_command[@]}" --target ".tools/nvrx-$release" --python-version 3.12 \
            --python-platform x86_64-manylinux_2_39 --requirement "requirements/nvrx-$release.txt"
    done
fi
touch "$stamp_file"
