"""The loop: requests, their scheduling, and their outputs."""
