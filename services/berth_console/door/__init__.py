"""Who is let in: sessions, and the ways to begin one."""
