"""`berth doctor`: finds what is wrong with a configuration or a mesh, and changes nothing."""
