"""Plain single-device Flax models that load Hugging Face checkpoints."""
