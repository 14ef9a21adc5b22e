#!/usr/bin/env bash
# Explores the API and runs a job with grpcurl alone. The server describes itself, so no proto file is needed.
# It reads BERTH_ADDRESS, BERTH_TOKEN and, for a private authority, BERTH_CA_FILE. See docs/guide/api.md.
set -euo pipefail
: "${BERTH_ADDRESS:?set it to HOST:PORT of the mesh}" "${BERTH_TOKEN:?set it to your token}"

# The token never leaves this machine unencrypted.
loopback='^(localhost|127(\.[0-9]+){3}|\[::1\]):[0-9]+$'
transport=()
if [[ -n ${BERTH_CA_FILE:-} ]]; then
  transport=(-cacert "$BERTH_CA_FILE")
elif [[ $BERTH_ADDRESS =~ $loopback ]]; then
  transport=(-plaintext)
fi

# grpcurl fills in the token itself, which keeps it out of the list of processes.
call() {
  grpcurl "${transport[@]}" -expand-headers -H 'authorization: Bearer ${BERTH_TOKEN}' -d "$2" \
    "$BERTH_ADDRESS" "berth.v1.SubmitService/$1"
}

echo "# Reflection and health need no token"
grpcurl "${transport[@]}" "$BERTH_ADDRESS" list
grpcurl "${transport[@]}" "$BERTH_ADDRESS" describe berth.v1.SubmitService.SubmitJobs
grpcurl "${transport[@]}" "$BERTH_ADDRESS" grpc.health.v1.Health/Check

echo "# Submit a job"
answer=$(call SubmitJobs '{"jobs": [{"template": {"command": ["echo", "hello from grpcurl"]}}]}')
echo "$answer"
id=$(tr -d ' \n' <<<"$answer" | sed 's/.*"ids":\["\([^"]*\)".*/\1/')

echo "# Follow its output to the end. JSON carries bytes as base64"
call ReadLogs "{\"id\": \"$id\", \"follow\": true}" | sed -n 's/.*"data": "\([^"]*\)".*/\1/p' |
  while read -r piece; do base64 --decode <<<"$piece"; done

echo "# See how it ended"
call GetJob "{\"id\": \"$id\"}"
