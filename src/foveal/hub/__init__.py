"""A checkpoint's files: finding them, downloading them, and reading their settings."""
