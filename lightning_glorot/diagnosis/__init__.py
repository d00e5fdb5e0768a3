"""Rules: plain functions from measurements to findings."""
