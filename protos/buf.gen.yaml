# "buf generate" in this folder writes the Java and C# messages to ../gen. It needs protoc on the PATH.
# For the calls, or for another language, add that language's plugins: see docs/guide/api.md.
version: v2
plugins:
  - protoc_builtin: java
    out: ../gen/java
  - protoc_builtin: csharp
    out: ../gen/csharp
