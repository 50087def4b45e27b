"""The engine that needs no conversion."""
