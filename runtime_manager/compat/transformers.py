"""What we use of transformers and PEFT, in part private. Neither is ever imported here."""

from __future__ import annotations

import copy
import functools
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

_OF_PEFT = re.compile(
    r"\.(token_adapter\.)?(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)"
)
_CHANGING_INITS = "pissa", "olora", "loftq", "corda", "lora_ga"


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model(module: object) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def is_peft_model(module: object) -> bool:
    return _is_a(module, "peft.peft_model", "PeftModel")


def has_adapters(module: nn.Module) -> bool:
    return any(_is_a(x, "peft.tuners.tuners_utils", "BaseTunerLayer") for x in module.modules())


def init_that_changes_the_base(module: nn.Module) -> str | None:
    """Such as PiSSA, which moves a part of each weight into the adapter."""
    configs = (x for each in module.modules() for x in vars(each).get("peft_config", {}).values())
    modes = (str(getattr(each, "init_lora_weights", "")) for each in configs)
    return next((each for each in modes if each.lower().startswith(_CHANGING_INITS)), None)


def models_in(module: nn.Module) -> dict[str, Any]:
    """Those of transformers that are inside no other, by their paths."""
    found: dict[str, Any] = {}
    for path, each in module.named_modules():
        if is_model(each) and not any(not at or path.startswith(f"{at}.") for at in found):
            found[path] = each
    return found


def without_peft(name: str) -> str:
    """The name that a tensor had before PEFT wrapped its layer."""
    return _OF_PEFT.sub("", name) if "peft" in sys.modules else name


class Conversion(NamedTuple):
    """How stored tensors become a model's, as when experts are fused."""

    keys: list[str]
    run: Callable[[Callable[[str], Tensor]], dict[str, Tensor]]  # It takes what reads a key.
    names: list[str]  # Of its results.


class ConversionError(Exception):
    def __init__(self, name: str, keys: list[str]) -> None:
        super().__init__(f"cannot make {name!r} from the {len(keys)} tensors like {keys[0]!r}")
        self.key = keys[0]


def fit(
    model: Any, stored: Mapping[str, Tensor], names: Collection[str]
) -> tuple[dict[str, str], list[Conversion]]:
    """As in `from_pretrained`: by name, the key that has its very values; and how to make others.

    `stored` has a tensor on meta for each key.
    """
    if (loading := sys.modules.get("transformers.core_model_loading")) is None:
        raise ImportError("to fill its models from files, install transformers 5 or newer")
    table = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    known = model.base_model_prefix, dict.fromkeys(names, True)
    renamed, parts = {}, dict[str, list[tuple[str, str]]]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, *known)
        if name not in names and key in names:
            name, pattern = key, None
        if name in names and pattern is None:
            renamed[name] = key
        elif name in names:
            parts.setdefault(name, []).append((key, pattern))

    def convert(name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[parts[name][0][1]])
        for key, pattern in parts[name]:
            converter.add_tensor(name, key, pattern, functools.partial(read, key))
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ConversionError(name, [key for key, _ in parts[name]]) from error
        return {n: each[0] if isinstance(each, list) else each for n, each in results.items()}

    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    runs = {name: functools.partial(convert, name) for name in parts}
    return renamed, [
        Conversion([key for key, _ in parts[name]], run, list(run(stored.__getitem__)))
        for name, run in runs.items()
    ]


def worth_naming(model: Any, missing: Iterable[str], unused: Iterable[str]) -> list[set[str]]:
    """Both, less what the model declares that files may lack, or have in excess."""
    report = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)
    return [report.missing_keys, report.unexpected_keys]


def tied_again(model: Any) -> dict[str, str]:
    """For each name that `from_pretrained` ties if the files lack it, the name that it takes."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def generation_config_in(folder: str) -> Any:
    return sys.modules["transformers"].GenerationConfig.from_pretrained(folder)


def set_generation_config(model: Any, config: Any) -> None:
    model.generation_config = config


def save_configs(model: Any, folder: str, class_name: str, dtype: Any) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [class_name]
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def adapter_state(model: Any, state: Mapping[str, Tensor]) -> list[Tensor]:
    """What `save_pretrained` of a PEFT model would write, given this state dict."""
    select = sys.modules["peft"].get_peft_model_state_dict
    return [x for name in model.peft_config for x in select(model, dict(state), name).values()]
