"""Private names of other libraries appear only in `_compat`, as docs/architecture.md says."""

import ast
from pathlib import Path

import lifelong_kernels as lk

PACKAGE = Path(lk.__file__).parent
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_C"}  # a NamedTuple's, and our extension


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in PUBLIC


def defined_names(tree):
    """What the file itself defines: functions, variables and attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", None) == "self" else ""


def used_names(tree):
    """Attributes, the strings given to getattr and its like, and the parts of absolute imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield str(getattr(node.args[1], "value", ""))
        elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                yield from f"{getattr(node, 'module', '')}.{alias.name}".split(".")


def test_no_file_outside_compat_uses_a_private_name_of_another():
    """That goes for another folder of this package too. Autograd documents its `_saved_*` names."""
    found = []
    for folder in {file.parent for file in PACKAGE.rglob("*.py")} - {PACKAGE / "_compat"}:
        trees = {file: ast.parse(file.read_text()) for file in folder.glob("*.py")}
        ours = {name for tree in trees.values() for name in defined_names(tree)}
        for file, tree in trees.items():
            names = {*filter(is_private, used_names(tree))} - ours
            found += [f"{file.name}: {name}" for name in names if not name.startswith("_saved_")]
    assert found == []


def test_nothing_scans_the_heap():
    trees = (ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py"))
    imports = (n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Import))
    assert "gc" not in {alias.name for node in imports for alias in node.names}
