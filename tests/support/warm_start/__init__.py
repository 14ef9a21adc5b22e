"""Starts Berth's processes as forks of one that has already imported it, since imports are most of what a start costs.

Each is a real process with its own arguments, variables, folder, streams, signals and exit status. It differs in that
every module is loaded, the hash seed is shared, and `ps` shows the fork server's command line.
"""
