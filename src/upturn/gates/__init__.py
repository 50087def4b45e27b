"""How likely an answer is to be right, and whether more tokens would pay."""
