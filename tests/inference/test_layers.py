"""Within the inference package too, imports run one way."""

from ..test_architecture import imports

LAYERS = [
    "query",
    "moments",
    "solver",
    "exact",
    "particles",
    "marginal",
    "answers",
    "posterior",
    "nan_masked",
    "label_sums",
    "any_order",
]


def test_each_part_imports_only_from_those_above_it():
    found = [(a[1], b[1]) for a, b in imports() if a[0] == b[0] == "_inference"]
    assert len(found) > 30
    assert not [(a, b) for a, b in found if LAYERS.index(b) > LAYERS.index(a)]
