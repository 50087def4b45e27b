"""The episode over an engine's token IDs."""
