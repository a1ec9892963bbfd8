"""The settings: what was asked for, in code or in `RUNTIME_MANAGER_<FIELD>` variables.

Stored pickles name `runtime_manager.config.RuntimeConfig`, so that name must stay here.
"""

from runtime_manager.config.model import ConfigFields, RuntimeConfig, merge, split_init_method

__all__ = ["ConfigFields", "RuntimeConfig", "merge", "split_init_method"]
