"""Speculative decoding: proposers of draft tokens, and the judge of whether they pay."""
