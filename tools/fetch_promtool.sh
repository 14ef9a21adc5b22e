#!/usr/bin/env bash
# Puts promtool in .tools/bin. conda-forge's Prometheus lacks it, and installing Debian's would start a server.
set -euo pipefail
bin=$(realpath "$(dirname "$0")/../.tools/bin")
[[ -x $bin/promtool ]] && exit
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
apt-get download --quiet prometheus || { apt-get update --quiet && apt-get download --quiet prometheus; }
dpkg-deb --fsys-tarfile prometheus_*.deb | tar --extract ./usr/bin/promtool
mv usr/bin/promtool "$bin"
