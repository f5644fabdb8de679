"""Pixtral's tower and processor. The rest of it is LLaVA, as its config says."""
