"""Lightning callbacks, one a file, and what they share."""
