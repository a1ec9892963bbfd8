"""All that is private to torch or to CPython, or differs between their versions."""
