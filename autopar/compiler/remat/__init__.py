"""Remat."""
