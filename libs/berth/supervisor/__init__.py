"""`berth up` and `berth down`: one mesh on this machine. Internal."""
