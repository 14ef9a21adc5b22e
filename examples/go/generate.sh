#!/bin/sh
# Writes the Go package for SubmitService to FOLDER/berth/v1. Needs protoc, protoc-gen-go and protoc-gen-go-grpc.
set -eu
out=${1:?name a folder for the generated code, as in: ./generate.sh gen}
mkdir -p "$out"
# submit.proto and all that it imports. Other services need their own files too.
protoc --proto_path="$(dirname "$0")/../../protos" --go_out="$out" --go-grpc_out="$out" \
  berth/v1/submit.proto berth/v1/fleet.proto berth/v1/job.proto berth/v1/use.proto
