"""Runs the ops around a very large value as a loop over tiles, so that it is never held whole."""
