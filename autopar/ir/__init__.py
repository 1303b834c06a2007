"""The immutable `Program`: tracing, editing, printing and running it."""
