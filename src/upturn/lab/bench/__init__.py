"""A workload on each engine, beside plain `generate`."""
