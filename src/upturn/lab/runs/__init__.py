"""Strategies compared live, from a plan to a run's folder."""
