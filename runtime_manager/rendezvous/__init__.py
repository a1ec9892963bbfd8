"""Forming the job: the ranks find each other, and check that they belong together."""
