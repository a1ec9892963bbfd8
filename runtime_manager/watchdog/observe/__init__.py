"""Turning the state of this rank's threads and of torch into plain data. Nothing here decides."""
