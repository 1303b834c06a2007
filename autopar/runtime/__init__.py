"""Placing arrays, compiling and running jobs."""
