"""`glorot run`. Nothing here imports torch before the program does."""
