"""Meshes, placements and dist attrs. Nothing here needs the devices to exist."""
