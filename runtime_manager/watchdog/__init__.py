"""Finding out who is at fault when the job fails, and waking the ranks that wait."""
