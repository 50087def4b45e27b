"""Question files, runs, replay, statistics, reports and benchmarks."""
