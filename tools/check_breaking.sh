#!/usr/bin/env bash
# Fails if the protos would break a client of any release.
set -euo pipefail
cd "$(dirname "$0")/.."

releases=$(tools/list_releases.sh)
for release in $releases; do
  echo "buf breaking: comparing with $release."
  git archive "$release" protos | buf breaking protos --against '-#format=tar,subdir=protos'
done
