"""From a scheduled batch, through the model, to sampled tokens."""
