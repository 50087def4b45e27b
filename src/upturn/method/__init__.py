"""The paper, as pure functions and two small modules, and the thresholds of `auto`."""
