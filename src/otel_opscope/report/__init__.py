"""Turns profiles into what people read: the text report, the page, `diff` and `why`."""
