"""Propagation of layouts, insertion of reshards, and partitioning."""
