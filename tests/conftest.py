import pytest

from pyro_ar import _scan
from pyro_ar._inference.answers import mixture

from .samples import MODULES


@pytest.fixture(params=MODULES)
def name(request):
    return request.param


@pytest.fixture(params=["fused", "blocked"])
def path(request, monkeypatch):
    """Run a test once on each implementation of the scan."""
    if request.param == "blocked":
        monkeypatch.setattr(_scan, "_path", lambda *_: _scan.blocked)
    return request.param


@pytest.fixture
def fused_only(monkeypatch):
    """Fail if anything falls back on the torch path."""
    for function in ("scan", "sweep"):
        monkeypatch.setattr(_scan.blocked, function, lambda *_: pytest.fail("left the fused path"))


@pytest.fixture
def particles_only(monkeypatch):
    """Send even small problems to the particle method."""
    monkeypatch.setattr(mixture, "exact_states", lambda *_: 1)
