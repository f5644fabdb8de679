"""Turns what a caller sends into token ids, with placeholder ranges for its media."""
