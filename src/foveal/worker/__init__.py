"""One rank: it loads its part of the model, plans its memory, and runs what it is sent."""
