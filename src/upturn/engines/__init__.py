"""Token IDs in and out, the store, and the episode over them."""
