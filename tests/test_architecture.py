"""Rules about the source code. The import order is checked by import-linter, in `make lint`.

Each rule is a function of one file's syntax tree, and is also shown code that breaks it.
"""

import ast
import re
import sys
from importlib import metadata

import pytest

import lightning_glorot
from lightning_glorot import experiments, theory
from lightning_glorot.integrations.transformers import GlorotCallback
from tests.helpers import ROOT

PACKAGE = ROOT / "lightning_glorot"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def imports(tree):
    plain = [alias.name for node in nodes(tree, ast.Import) for alias in node.names]
    taken = [(node, alias) for node in nodes(tree, ast.ImportFrom) for alias in node.names]
    return plain + [f"{node.module}.{alias.name}" for node, alias in taken if not node.level]


def names_used(tree):
    """As an attribute of anything but ``self``, in an import, or as a string for ``getattr``."""
    own = ("self", "cls", "super()")
    names = [n.attr for n in nodes(tree, ast.Attribute) if ast.unparse(n.value) not in own]
    for call in nodes(tree, ast.Call):
        if ast.unparse(call.func) in ("getattr", "setattr", "hasattr"):
            names.append(getattr(call.args[1], "value", ""))
    foreign = [name for name in imports(tree) if not name.startswith("lightning_glorot")]
    return [*map(str, names), *(part for name in foreign for part in name.split("."))]


def our_private_names():
    for tree in TREES.values():
        yield from (node.name for node in nodes(tree, ast.FunctionDef))
        yield from (getattr(node.target, "id", "") for node in nodes(tree, ast.AnnAssign))
        for node in nodes(tree, ast.Attribute):
            if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


OURS = {*our_private_names(), "_replace", "_asdict"}  # Named tuples have these public methods.


def registers_a_hook(tree):
    everything = [*names_used(tree), *(node.attr for node in nodes(tree, ast.Attribute))]
    return any(re.fullmatch(r"register_(?!post_import)\w*hook", name) for name in everything)


def uses_a_foreign_private_name(tree):
    return any(re.match("_[^_]", name) and name not in OURS for name in names_used(tree))


def reads_param_groups(tree):
    return "param_groups" in names_used(tree)


def has_a_bare_threshold(tree):
    """0, 1 and 2 are left alone, since they say "none", "one" and "a pair" or "a matrix"."""
    compared = [n for c in nodes(tree, ast.Compare) for n in nodes(c, ast.Constant)]
    return any(type(n.value) in (int, float) and n.value not in (0, 1, 2) for n in compared)


def imports_an_undeclared_package(tree):
    def canonical(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("-", "_")

    # The development extra is no excuse, since users do not have it.
    required = [r for r in metadata.requires("lightning-glorot") if "'dev'" not in r]
    packages = {name.partition(".")[0] for name in imports(tree)}
    return any(
        not set(map(canonical, required)) & set(map(canonical, PROVIDERS.get(package, [])))
        for package in packages - {*sys.stdlib_module_names, "lightning_glorot"}
    )


PROVIDERS = metadata.packages_distributions()


@pytest.mark.parametrize(
    ("breaks_rule", "folder", "allowed", "violations"),
    [
        (
            registers_a_hook,
            "",
            {"capture/hooks.py", "observe/step_tracker.py", "_utils/torch_internals.py"},
            ["self.register_forward_hook(f)", "getattr(x, 'register_hook')(f)"],
        ),
        (
            uses_a_foreign_private_name,
            "",
            {"_utils/torch_internals.py", "_utils/lightning_internals.py"},
            ["import torch._dynamo", "from torch import _C", "x._grad", "getattr(x, '_grad')"],
        ),
        (reads_param_groups, "", {"measure/optimizers.py"}, ["optimizer.param_groups[0]"]),
        (has_a_bare_threshold, "diagnosis/", set(), ["share > 0.5", "a < 10 * b"]),
        (imports_an_undeclared_package, "", set(), ["import os, pytest", "import nowhere"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_only_the_allowed_files_do_this(breaks_rule, folder, allowed, violations):
    assert all(breaks_rule(ast.parse(code)) for code in violations)
    found = {path for path, tree in TREES.items() if path.startswith(folder) and breaks_rule(tree)}
    assert found == allowed


def test_type_checkers_see_the_names_that_are_imported_lazily():
    declared = {name for name in imports(TREES["__init__.py"]) if "._" not in name}
    public = [getattr(lightning_glorot, name) for name in lightning_glorot.__all__]
    real = {f"{value.__module__}.{value.__name__}" for value in public}
    assert {name for name in declared if name.startswith("lightning_glorot")} == real


def test_public_names_have_an_example_and_a_reference_entry():
    reference = (ROOT / "docs/api.md").read_text()
    public = [getattr(m, n) for m in (lightning_glorot, experiments, theory) for n in m.__all__]
    for value in (*public, GlorotCallback):
        assert ">>>" in value.__doc__ and re.search(rf"`{value.__name__}\b", reference), value
