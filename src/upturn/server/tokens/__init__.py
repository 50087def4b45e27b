"""Chat over token IDs: for a model in this process, and for trained heads."""
