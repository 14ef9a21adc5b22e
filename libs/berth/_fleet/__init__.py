"""What both clients share for work on nodes."""
