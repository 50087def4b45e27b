"""vLLM, started by us."""
