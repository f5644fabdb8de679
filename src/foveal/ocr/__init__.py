"""Documents to Markdown, HTML or JSON."""
