"""Strategies compared, and `auto` calibrated, on recorded traces."""
