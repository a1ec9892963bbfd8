"""From a folder of weights to a module, and back, with no rank ever holding the whole model."""

from runtime_manager.pretrained.export import export_safetensors
from runtime_manager.pretrained.load import StoredWeights

__all__ = ["StoredWeights", "export_safetensors"]
