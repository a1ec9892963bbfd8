"""Rules on the package's source that the linters cannot check."""

import ast
from pathlib import Path

import runtime_manager

PACKAGE = Path(runtime_manager.__file__).parent

# Objects of Python's, torch's and pytest's, whose API is assignment.
FOREIGN = {
    "checkpoint/storage.py": {"file"},
    "comm/autograd.py": {"ctx"},
    "comm/backends/c10d.py": {"options"},
    "demo/model.py": {"self.head"},
    "job/default_group.py": {"sys"},
    "process/exits.py": {"sys"},
    "process/generators.py": {"generator.bit_generator"},
    "process/logs.py": {"record"},
    "modules/ddp_hook.py": {"ddp"},
    "modules/memory.py": {"tensor"},
    "process/precision.py": {"torch.backends.cudnn"},
    "pytest_plugin.py": {"report", "test.hypothesis", "warnings"},
    "state/modes.py": {"submodule"},
    "step/held_back.py": {"shard"},
    "step/reducer.py": {"parameter"},
    "step/whole_copies.py": {"copy", "shard", "smallest"},
}
PUBLIC = {"_exit", "_replace", "_make", "_fields", "_asdict"}  # Of `os` and of named tuples.


def foreign_attributes(source):
    """The uses of attributes, other than through `self`, that no class of this file declares."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for body in (node.body for node in nodes if isinstance(node, ast.ClassDef)):
        own |= {item.target.id for item in body if isinstance(item, ast.AnnAssign)}
        own |= {item.name for item in body if isinstance(item, ast.FunctionDef)}
    return [node for node in attributes if node.attr not in own and not node.attr.endswith("__")]


def outside_compat():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.parent.name != "compat":
            name = path.relative_to(PACKAGE).as_posix()
            yield from ((name, node) for node in foreign_attributes(path.read_text()))


def test_the_scan_tells_own_attributes_from_others():
    source = "class A:\n x: int\n def f(self, a): self.y = a.x = a.y = self.y.z = 1"
    assert [ast.unparse(node) for node in foreign_attributes(source)] == ["self.y.z"]


def test_no_file_assigns_an_attribute_of_another_files_object():
    assert not [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for name, node in outside_compat()
        if not isinstance(node.ctx, ast.Load)
        and ast.unparse(node.value) not in FOREIGN.get(name, ())
    ]


def test_only_compat_uses_private_attributes_of_others():
    assert not [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for name, node in outside_compat()
        if node.attr.startswith("_") and node.attr not in PUBLIC
    ]
