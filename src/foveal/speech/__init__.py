"""From a recording of any length to its words and their times."""
