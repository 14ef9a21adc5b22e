#!/usr/bin/env bash
# Puts Debian's Docker Engine and its client in .tools/docker. Installing them would start a server, or replace another.
set -euo pipefail
target=$(realpath "$(dirname "$0")/../.tools")/docker
[[ -x $target/dockerd ]] && exit
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
apt-get download --quiet docker.io || { apt-get update --quiet && apt-get download --quiet docker.io; }
dpkg-deb --fsys-tarfile docker.io_*.deb | tar --extract ./usr/bin/docker ./usr/sbin/docker-proxy ./usr/sbin/dockerd
mkdir -p "$target"
mv usr/bin/docker usr/sbin/docker-proxy usr/sbin/dockerd "$target"
