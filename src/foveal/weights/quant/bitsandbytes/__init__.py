"""The formats of bitsandbytes: reading them, making them, and writing them."""
