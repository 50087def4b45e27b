"""Traces of one question, from an engine or the store, and what they cost."""
