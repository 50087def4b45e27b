"""A model's text: its chat template, its thinking markers, and decoding."""
