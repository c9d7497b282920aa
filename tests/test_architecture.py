"""Imports run one way."""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

import pyro_ar
from pyro_ar._models.any_order import AnyOrderChain
from pyro_ar._models.orderless.separate.chain import SeparateChain
from pyro_ar._models.orderless.shared.chain import SharedChain

ROOT = Path(pyro_ar.__file__).parent
LAYERS = [
    "_torch_internals",
    "_pyro_internals",
    "_checks",
    "_progress",
    "_chunks",
    "_tensors",
    "_variables",
    "_evidence",
    "_weights",
    "_scan",
    "_models",
    "_inference",
    "_networks",
    "_sequences",
    "_training",
    "_search",
    "_pyro",
    "_tables",
    "_storage",
    "__init__",
]
INTERFACES = {
    "any_order",
    "base",
    "cell",
    "chain",
    "inputs",
    "joint",
    "module",
    "objective",
    "series",
}  # of _models


def imports():
    """Each import within the library, as the parts of the importing and the imported name."""
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(name, ".".join(["pyro_ar", *own[:-1]]))
                names = [f"{base}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from ((own, n.split(".")[1:]) for n in names if n.startswith("pyro_ar."))


def test_each_package_imports_only_from_those_above_it():
    """But for the door for old files, through which a guide passes its own ``state_dict``."""
    found = [(a, b) for a, b in imports() if b[:2] != ["_storage", "upgrade"]]
    assert len(found) > 100
    assert not [(a, b) for a, b in found if LAYERS.index(b[0]) > LAYERS.index(a[0])]


def test_the_folders_of_the_tables_import_one_way():
    floors = [
        "__init__",
        "columns",
        "times",
        "reading",
        "asking",
        "report",
        "sites",
        "training",
        "density",
    ]
    inner = [(a[1], b[1]) for a, b in imports() if a[0] == b[0] == "_tables"]
    assert not [(a, b) for a, b in inner if floors.index(b) > floors.index(a)]


def test_solvers_and_fit_know_no_particular_model():
    generic = [b for a, b in imports() if a[0] in ("_inference", "_training")]
    assert not [b for b in generic if b[0] == "_networks"]
    assert {b[1] for b in generic if b[0] == "_models"} <= INTERFACES


def test_tables_are_a_client_of_the_models():
    """They import a model only to build it, and use nothing of a chain beyond its interfaces."""
    used = [b for a, b in imports() if a[0] == "_tables" and b[0] == "_models"]
    assert {b[2] for b in used if b[1] == "orderless"} == {"MAX_SEPARATE", "OrderlessNADEModule"}
    inner = {*SeparateChain.event_dims, *SharedChain.event_dims, "layers", "one"}
    inner -= {"loc", "scale", "evidence"}  # which frames and questions have too
    methods = {*dir(SeparateChain), *dir(SharedChain)} - {*dir(AnyOrderChain)}
    for path in [*(ROOT / "_tables").rglob("*.py"), ROOT / "_inference" / "any_order.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                of_a_chain = re.search(r"chain(s\[0\]|\.rounded\(\))?$", ast.unparse(node.value))
                assert not (of_a_chain and node.attr in methods), (path.name, node.attr)
                assert node.attr not in inner, (path.name, node.attr)
                assert not (isinstance(node.ctx, ast.Store) and "chain" in ast.unparse(node.value))


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in ROOT.rglob("*.py"))
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(names).items() if count > 1] == []
