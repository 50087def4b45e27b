"""Fitting the gate and the cut policy."""
