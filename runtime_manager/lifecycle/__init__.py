"""The runtime's states, and all that `start` acquires and `shutdown` gives back."""
