"""`watch`: monitors a program that has no callback, and finds what it trains."""
