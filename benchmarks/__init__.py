"""Timings of fitkit relative to other fitters. Run them with `python -m benchmarks`."""
