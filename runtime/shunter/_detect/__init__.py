"""What hardware is here, and how much of it this process may use."""
