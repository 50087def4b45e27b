"""Samples that have been paid for, by their content."""
