"""Finding the mistakes that raise nothing."""
