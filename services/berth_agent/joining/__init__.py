"""An agent that dials out: it joins a mesh with a token, and is then called through its tunnel."""
