"""What is kept on disk: the store, saved heads and run folders."""
