"""A request in flight: its choices, their draws, their text, and the rules that end them."""
