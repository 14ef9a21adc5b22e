#!/usr/bin/env bash
# Fails if the protos would break a client of the latest release: the nearest tag such as v1.2.0 behind HEAD.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! release=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null); then
  echo "buf breaking: nothing was compared, since this checkout has no release tag (v1.2.0 or the like)."
  if [[ $(git rev-parse --is-shallow-repository 2>/dev/null) == true ]]; then
    echo 'The clone is shallow, which can hide one. Run "git fetch --unshallow --tags" first.'
  fi
  exit 0
fi
echo "buf breaking: comparing with $release."
git archive "refs/tags/$release" protos | buf breaking protos --against '-#format=tar,subdir=protos'
