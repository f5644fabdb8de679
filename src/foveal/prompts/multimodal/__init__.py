"""A prompt's media: from their sources to their places among its tokens."""
