"""Reads reasoning and tool calls out of an answer's text."""
