"""Chat in front of another server, which keeps its own template, sampling and parsers."""
