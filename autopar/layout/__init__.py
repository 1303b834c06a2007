"""Meshes, placements and dist attrs. Only conversions to and from JAX's meshes see devices."""
