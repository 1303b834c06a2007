"""Scripts that show autopar at work. Run them from the repository root with `python -m`."""
