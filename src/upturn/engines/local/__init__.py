"""Models in our own process. No other part of `engines` needs torch."""
