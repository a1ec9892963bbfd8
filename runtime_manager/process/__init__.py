"""What belongs to this process: variables, signals, children, precision, logs and seeds."""
