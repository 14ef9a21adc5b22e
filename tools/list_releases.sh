#!/usr/bin/env bash
# Prints the released commits, one a line. Fails if there is none, or if this checkout lacks one.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! releases=$(grep -Ev '^(#|$)' tools/releases.txt); then
  echo "tools/releases.txt names no commit, so nothing can be compared. Restore it." >&2
  exit 1
fi
for release in $releases; do
  if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
    echo "This checkout lacks the released commit $release, which tools/releases.txt names." >&2
    echo 'Use a full clone, or run "git fetch --unshallow" in a shallow one.' >&2
    exit 1
  fi
done
echo "$releases"
