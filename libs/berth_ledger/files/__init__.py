"""What the store holds, and for whom: jobs refer to archives, archives use chunks, and each chunk has a blob."""
