"""Programs written against release b04aa08, which every later commit must run alike."""
