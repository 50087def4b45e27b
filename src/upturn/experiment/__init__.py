"""Whole runs: their plan, their cost beforehand, and their execution."""
