"""How a model, an optimizer or a nested value is read: its tensors, names and fingerprints."""
