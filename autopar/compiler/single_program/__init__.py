"""A whole step as one program over the whole mesh: its slots, its ticks, and its body."""
