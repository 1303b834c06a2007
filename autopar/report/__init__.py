"""A plan as its users see it: figures, warnings and text."""
