"""What the commands do. Each returns a frozen record, and never prints."""
