"""A prompt's images and videos: from their sources to their places among its tokens."""
