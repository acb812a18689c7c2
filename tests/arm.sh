#!/bin/sh
# arm.sh PYTHON FOLDER: unpack Debian 12's Python for 64-bit ARM and Ferrule's dependencies there, for test_arm.py.
# It needs no root, and installs nothing on this system.
set -eu
python=$1
folder=$(realpath -m "$2")
mkdir -p "$folder/lists/partial" "$folder/packages"
apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Lists=$folder/lists
    -o Dir::State::Status=/dev/null -o Dir::Cache=$folder/packages"
$apt update
(cd "$folder/packages" && $apt download python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libgcc-s1 \
    libstdc++6 libbz2-1.0 libexpat1 libffi8 liblzma5 libssl3 libuuid1 libzstd1 zlib1g)
for package in "$folder"/packages/*.deb; do
    dpkg -x "$package" "$folder/root"
done
"$python" -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    <"$(dirname "$0")/../pyproject.toml" >"$folder/requirements.txt"
"$python" -m pip install --quiet --upgrade --target "$folder/site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --requirement "$folder/requirements.txt" pytest
