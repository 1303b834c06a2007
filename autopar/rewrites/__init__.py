"""Rewrites of a function: fusions, mixed precision, int8, and buckets of gradients."""
