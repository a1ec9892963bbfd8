"""A byte-level transformer, trained on any number of ranks. Read `train.py` first."""
