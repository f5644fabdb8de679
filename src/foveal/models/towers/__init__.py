"""The vision towers that families share."""
