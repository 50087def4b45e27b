"""The paper, as pure functions and two small modules, and the data of our own rule."""
