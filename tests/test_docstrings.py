"""Every public name has a docstring that serves at `help()`, and its example runs."""

import doctest
import inspect

import pytest
import torch

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect

PUBLIC = {name: getattr(lk, name) for name in lk.__all__ if name != "ops"}
PUBLIC |= {f"ops.{name}": getattr(lk.ops, name) for name in lk.ops.__all__} | {"protect": protect}
each_public = pytest.mark.parametrize("item", PUBLIC.values(), ids=PUBLIC)


def our_members(item):
    """The item, and its public methods and properties that this package defines."""
    classes = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith(lk.__name__)]
    members = {name: getattr(item, name) for c in classes for name in vars(c) if name[0] != "_"}
    return [item, *(m for m in members.values() if isinstance(m, property) or inspect.isroutine(m))]


@each_public
def test_the_docstring_names_each_argument_and_has_an_example(item):
    docstring = inspect.getdoc(item)
    arguments = inspect.signature(item).parameters.values()
    named = [a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    assert [name for name in named if name not in docstring] == []
    assert ">>> " in docstring
    assert all(map(inspect.getdoc, our_members(item)))


@each_public
def test_the_examples_run(item):
    runner = doctest.DocTestRunner()
    for member in our_members(item):
        names = {"torch": torch, "lk": lk}
        example = doctest.DocTestParser().get_doctest(inspect.getdoc(member), names, "", None, None)
        assert runner.run(example).failed == 0
