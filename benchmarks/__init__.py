"""Studies that are too long for the tests. Run each with ``python -m benchmarks.NAME``."""
