"""The reshard functions, their registry, and the search that composes them."""
