"""Analytic estimates of work and memory."""
