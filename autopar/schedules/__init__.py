"""Schedules as data, their simulator, and the generators of the named ones."""
