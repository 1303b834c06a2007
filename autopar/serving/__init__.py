"""Exports functions, runs them without their source, and generates text."""
