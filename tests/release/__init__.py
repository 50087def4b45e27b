"""Programs written against each release, which every later commit must run alike."""
