version: v2
clean: true
inputs:
  - directory: ../../protos
plugins:
  - local: protoc-gen-es
    out: gen
    opt: [target=js+dts, import_extension=js]
