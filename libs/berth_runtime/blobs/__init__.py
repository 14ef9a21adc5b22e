"""The bytes of the store, by key, in a folder or an S3 bucket."""
