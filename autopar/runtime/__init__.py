"""Placing arrays and running jobs: the only code that touches devices."""
