"""What stopping early does to the server's own traffic, and the threshold that follows."""
