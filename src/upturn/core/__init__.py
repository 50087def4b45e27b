"""What every other package shares: the episode's protocol, settings, and plumbing."""
