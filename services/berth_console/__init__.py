"""The web console. It is a client of the public API, as whoever has signed in."""
