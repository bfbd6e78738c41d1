#!/usr/bin/env bash
# Builds a stand-in for the NeMo 26.06 image as a root file system: build.sh DIRECTORY [TRANSFORMER_ENGINE_ARCHIVE]
# It needs root, debootstrap and micromamba. Without the archive, Transformer Engine has no torch extension.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
rootfs=$1
transformer_engine_archive=${2:-}
uv=$here/../../../.tools/uv/bin/uv
site_packages=$rootfs/opt/venv/lib/python3.12/site-packages

# Debian 13, because nvidia-resiliency-ext's wheel needs glibc 2.39.
debootstrap --variant=minbase --include=g++,make trixie "$rootfs" &
debootstrap_pid=$!
micromamba create --quiet --yes --prefix "$rootfs.python" --channel conda-forge python=3.12
install=("$uv" pip install --quiet --python "$rootfs.python/bin/python" --python-platform x86_64-manylinux_2_39)
"${install[@]}" --target "$rootfs.packages" --requirement "$here/requirements.txt"
if [[ -n $transformer_engine_archive ]]; then
    tar --extract --no-same-owner --file "$transformer_engine_archive" --directory "$rootfs.packages"
else
    "${install[@]}" --target "$rootfs.packages" --no-deps transformer-engine==2.16.1 transformer-engine-cu13==2.16.1
fi
wait "$debootstrap_pid"

mv "$rootfs.python" "$rootfs/opt/python"
chroot "$rootfs" /opt/python/bin/python3.12 -m venv --without-pip /opt/venv
rmdir "$site_packages"
mv "$rootfs.packages" "$site_packages"
cp -R "$here/apex" "$site_packages/"
install -D /etc/ssl/certs/ca-certificates.crt "$rootfs/etc/ssl/certs/ca-certificates.crt"

# install_editable REQUIREMENT DIRECTORY
install_editable() {
    local pip=(chroot "$rootfs" /opt/venv/bin/python -m pip --quiet --quiet --no-cache-dir)
    local download_directory=/tmp/${1%%=*}
    "${pip[@]}" download --no-deps --no-binary :all: --no-build-isolation --dest "$download_directory" "$1"
    mkdir -p "$rootfs$2"
    tar --extract --no-same-owner --strip-components 1 --file "$rootfs$download_directory"/*.tar.gz --directory "$rootfs$2"
    "${pip[@]}" install --no-deps --no-build-isolation --editable "$2"
}
install_editable megatron-bridge==0.5.0 /opt/Megatron-Bridge
install_editable megatron-core==0.18.0 /opt/Megatron-Bridge/3rdparty/Megatron-LM
cp "$here/Makefile" "$rootfs/opt/Megatron-Bridge/3rdparty/Megatron-LM/megatron/core/datasets/"

# NVIDIA's build copies the trees with `COPY --chmod=644`, so only root can enter their directories.
find "$rootfs/opt/Megatron-Bridge" -name __pycache__ -prune -exec rm -r {} +
find "$rootfs/opt/Megatron-Bridge" -mindepth 1 ! -type l -exec chmod 644 {} +
chroot "$rootfs" /opt/venv/bin/python -m compileall -qq -j0 /opt/venv/lib || true # some packages ship Python 2 files
