"""One short file for each rule of what to generate and what to return."""
