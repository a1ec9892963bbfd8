"""Writes reference.md from the docstrings, so that the page and the editor say the same."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import runtime_manager
from runtime_manager import DistributedRuntime, RuntimeConfig

PAGE = Path(__file__).with_name("reference.md")

INTRODUCTION = """\
# Reference

<!-- Made from the docstrings by `nox -s reference`. Edit those, not this page. -->

These are all the public names; submodules are private. Each docstring also has an example, which
your editor or `help()` shows. All ranks must make a call that is *collective*, in the same order.
[Semantics](semantics.md) has the rules that span several calls.
"""

# The members of `DistributedRuntime`, in the order of the page.
TOPICS = {
    "Identity": """rank world_size is_main is_distributed local_rank local_world_size is_local_main
        node_rank num_nodes device backend collective_device launcher config sources describe""",
    "Life cycle": """start shutdown reset is_running error on_init on_shutdown remove_hook
        process_group owns_process_group""",
    "Collectives": """barrier all_reduce reduce broadcast all_gather gather reduce_scatter scatter
        all_to_all all_gather_object gather_object sync_any sync_all""",
    "Groups": "new_group local_group device_mesh group",
    "Modules": "empty_parameters place_module broadcast_parameters wrap_ddp wrap_fsdp unwrap",
    "Data": "data_loader shard to_device seed_everything",
    "Gradients": "accumulate no_sync clip_grad_norm_",
    "Checkpoints": """save_checkpoint wait_for_checkpoint load_checkpoint full_state_dict
        export_safetensors""",
    "Preemption": "should_stop request_stop worker_init_fn",
    "Diagnostics": "check_replicas check_finite straggler_report breakpoint",
    "The main rank": "print main_only main_first run_on_main quiet_workers log_filter",
    "Precision": "autocast pin_fp32 pinned_fp32 is_reduced_precision warn_if_reduced_precision",
}
LABELS = {"Args": "", "Attributes": "**Attribute** ", "Raises": "**Raises** "}


def call_of(name: str, function: Any) -> str:
    """Return the signature without its types, which are an editor's to show."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def default_of(field: str) -> str:
    value = RuntimeConfig.model_fields[field].default
    if isinstance(value, timedelta):
        return f" The default is {value.total_seconds() / 60:g} minutes."
    return "" if value is None else f" The default is `{value!r}`."


def paragraphs(thing: Any) -> Iterator[str]:
    """Turn a Google-style docstring, less its example, into Markdown."""
    for paragraph in (inspect.getdoc(thing) or "").partition("\nExample:")[0].strip().split("\n\n"):
        section, _, body = paragraph.partition(":\n")
        if thing is RuntimeConfig and section == "Raises":
            for name, field in RuntimeConfig.model_fields.items():
                yield f"- `{name}`: {' '.join(field.description.split())}{default_of(name)}"
        if section == "Returns":
            yield f"- **Returns:** {' '.join(body.split())}"
        elif section in LABELS:
            for item in re.split(r"\n(?=\S)", textwrap.dedent(body)):
                name, text = " ".join(item.split()).split(": ", 1)
                yield f"- {LABELS[section]}`{name}`: {text}"
        else:
            yield f"{paragraph}\n"


def entry(level: int, name: str, thing: Any) -> str:
    lines = [f"{'#' * level} `{name}`\n"]
    if thing is DistributedRuntime:
        lines.append(f"`{call_of(name, thing.__init__)}`\n")
    elif inspect.isroutine(thing):
        lines.append(f"`{call_of(name, thing)}`\n")
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        bases = " and ".join(f"`{base.__name__}`" for base in thing.__bases__)
        lines.append(f"A subclass of {bases}.\n")
    return "\n".join([*lines, *paragraphs(thing)]).rstrip() + "\n"


def members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
            yield entry(3, f"{kind.__name__}.{name}", getattr(kind, name))


def page() -> str:
    exports = {name: getattr(runtime_manager, name) for name in runtime_manager.__all__}
    sections = {"DistributedRuntime": [entry(2, "DistributedRuntime", DistributedRuntime)]}
    for topic, names in TOPICS.items():
        sections[topic] = [f"## {topic}\n"]
        sections[topic] += [entry(3, n, getattr(DistributedRuntime, n)) for n in names.split()]
    for name in (
        "RuntimeConfig",
        "Group",
        "DistributedLoader",
        "Shards",
        "StragglerReport",
        "launch",
    ):
        sections[name] = [entry(2, name, exports[name]), *members(exports[name])]
    sections["Errors"] = ["## Errors\n", "[Troubleshooting](troubleshooting.md) has the fixes.\n"]
    sections["Errors"] += [entry(3, n, each) for n, each in exports.items() if n not in sections]

    contents = " ·\n".join(f"[{name}](#{name.lower().replace(' ', '-')})" for name in sections)
    parts = [part for section in sections.values() for part in section]
    return "\n".join([INTRODUCTION, f"{contents}\n", *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
