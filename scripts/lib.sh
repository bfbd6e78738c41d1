# shellcheck shell=bash
# Functions for all scripts: selecting Python, parsing arguments, and running `laoyao` without starting a container.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Prefer the checkout's virtual environment, except in Laoyao's image, where it would be the host's, mounted.
if [[ -z ${PYTHON:-} ]]; then
    if [[ -x $ROOT/.venv/bin/python && -z ${LAOYAO_IN_IMAGE:-} ]]; then
        PYTHON=$ROOT/.venv/bin/python
    else
        PYTHON=python3
    fi
fi

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

is_in_container() {
    [[ -e /.dockerenv || -e /run/.containerenv ]] ||
        [[ -n ${APPTAINER_CONTAINER:-}${ENROOT_PID:-}${KUBERNETES_SERVICE_HOST:-}${LAOYAO_IN_IMAGE:-} ]]
}

should_use_container() {
    case ${USE_DOCKER:-auto} in
        1 | [Tt]rue | [Yy]es) return 0 ;;
        0 | [Ff]alse | [Nn]o) return 1 ;;
        auto) ! is_in_container ;;
        *) exit_with_error "USE_DOCKER must be 0 or 1, not '$USE_DOCKER'" ;;
    esac
}

# Sets DRY_RUN if an argument is --dry-run, and ARGUMENTS to all other arguments.
parse_dry_run_flag() {
    local argument
    DRY_RUN=''
    ARGUMENTS=()
    for argument in "$@"; do
        if [[ $argument == --dry-run ]]; then
            DRY_RUN=1
        else
            ARGUMENTS+=("$argument")
        fi
    done
}

is_dry_run() {
    [[ -n ${DRY_RUN:-} ]]
}

# Prints its arguments as one shell-quoted line.
print_command() {
    printf '%q ' "$@"
    echo
}

# Replaces the shell with `laoyao ARGUMENT...`. A dry run prints the command and returns.
run_laoyao_directly() {
    if is_dry_run; then
        print_command "$PYTHON" -P -m laoyao "$@"
    else
        exec "$PYTHON" -P -m laoyao "$@"
    fi
}

# Sets MODEL and PORT from the arguments, which override the environment, and ARGUMENTS to all other arguments.
parse_server_arguments() {
    parse_dry_run_flag "$@"
    set -- "${ARGUMENTS[@]}"
    ARGUMENTS=()
    PORT=${PORT:-5000}
    MODEL=${MODEL:-${RUN_DIR:-runs/laoyao-2b}}
    if [[ $# -gt 0 && $1 != -* ]]; then
        MODEL=$1
        shift
    fi
    while [[ $# -gt 0 ]]; do
        case $1 in
            --port=*) PORT=${1#*=} ;;
            --port)
                PORT=${2:?--port needs a number}
                shift
                ;;
            *) ARGUMENTS+=("$1") ;;
        esac
        shift
    done
    if [[ -e $MODEL ]]; then
        MODEL=$(realpath -- "$MODEL")
    fi
}
