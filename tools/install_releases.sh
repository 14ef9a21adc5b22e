#!/usr/bin/env bash
# Installs each release in .releases/COMMIT, with the dependencies that it asked for, for tests/compatibility.
set -euo pipefail
cd "$(dirname "$0")/.."

releases=$(tools/list_releases.sh)
for release in $releases; do
  folder=.releases/$release
  [[ -e $folder/.ready ]] && continue
  echo "Installing the release $release."
  rm -rf "$folder"
  mkdir -p "$folder/source"
  git archive "$release" | tar --extract --directory "$folder/source"
  "${PYTHON:-python3}" -m venv "$folder/venv"
  "$folder/venv/bin/python" -m pip install --quiet "$folder/source"
  rm -r "$folder/source"
  touch "$folder/.ready"
done
