"""Plain single-device Flax models. GPT-2 and Llama also load Hugging Face checkpoints."""
