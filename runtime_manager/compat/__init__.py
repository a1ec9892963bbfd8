"""All that is private to torch, NumPy or CPython, or differs between their versions."""
