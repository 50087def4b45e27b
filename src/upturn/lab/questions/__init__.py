"""Questions and gold answers, from files as people save them."""
