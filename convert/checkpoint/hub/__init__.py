"""Checkpoints on the Hugging Face Hub, downloaded or streamed."""
