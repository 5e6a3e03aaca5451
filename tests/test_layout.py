"""What test files share belongs in tests/support, so no file here imports a test file."""

import ast
from importlib.util import resolve_name

from tests.support.environment import ROOT


def imported_names(file):
    """The dotted name of everything that `file` imports, at any depth in its code."""
    package = ".".join(file.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_file():
    test_modules = {file.stem for file in ROOT.glob("tests/**/test_*.py")}
    offenders = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in ROOT.glob("tests/**/*.py")
        for name in imported_names(file)
        if test_modules.intersection(name.split("."))
    ]
    assert not offenders


def test_every_folder_of_tests_is_a_package():
    """Otherwise pytest puts the folder on sys.path, where its files shadow installed modules."""
    folders = {file.parent for file in ROOT.glob("tests/**/test_*.py")}
    assert not [folder for folder in folders if not (folder / "__init__.py").exists()]
