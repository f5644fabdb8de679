"""From files, URLs and arrays to pixels."""
