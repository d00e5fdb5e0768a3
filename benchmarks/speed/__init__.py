"""Each figure is a ratio of alternating runs in one process. `make bench` prints them all."""
