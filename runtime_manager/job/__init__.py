"""What belongs to this set of ranks: its groups, their connections, and their teardown."""
