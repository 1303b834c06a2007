"""Timings of autopar beside its peers. Run them from the repository root with `python -m`."""
