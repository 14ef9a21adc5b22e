"""Berth's benchmarks: `make bench`, or `python -m tests.benchmarks [NAME...] [--runs N]`.

To add one, write a module with a docstring and `run(folder, yardstick) -> list[Figure]`, and list it in `__main__`.
"""
