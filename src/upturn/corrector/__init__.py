"""A model, a strategy and what was fitted for them, ready to answer questions."""
