"""Trains and judges the gate alone, on responses that a researcher already has."""
