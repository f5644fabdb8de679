"""The prefix cache on disk, which outlives its engine."""
