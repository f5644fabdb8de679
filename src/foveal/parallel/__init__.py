"""Runs a model on several processes: sharding, collectives, placement and launch."""
