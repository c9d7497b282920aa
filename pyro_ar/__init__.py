"""Autoregressive density models for Pyro: FVSBN, NADE, RNADE and Bayesian networks."""

from typing import TYPE_CHECKING, Any

from ._evidence import Evidence
from ._inference.nan_masked import NanMasked
from ._inference.posterior import Posterior, posterior
from ._models.ensemble import Ensemble, EnsembleModule
from ._models.fvsbn import FVSBN, FVSBNModule
from ._models.nade import NADE, NADEModule
from ._models.orderless import OrderlessNADE, OrderlessNADEModule
from ._models.rnade import RNADE, RNADEModule
from ._networks.distribution import BayesianNetwork
from ._networks.module import BayesianNetworkModule
from ._pyro.fitting.fit import fit_guide
from ._pyro.guides.auto_nade import AutoNADE
from ._pyro.objectives.elbo import LeaveOneOutELBO
from ._pyro.register import register
from ._search.learn import learn_edges
from ._sequences import SequenceModule
from ._storage import load, save
from ._training.fit import fit
from ._training.loop import FitResult
from ._variables import Binary, Integer, Nominal, Real

if TYPE_CHECKING:
    from ._tables.density import TableDensity as TableDensity

__version__ = "0.1.0"

# TableDensity is public too, but is left out so that `import *` works without the tables extra.
__all__ = [
    "FVSBN",
    "NADE",
    "RNADE",
    "AutoNADE",
    "BayesianNetwork",
    "BayesianNetworkModule",
    "Binary",
    "Ensemble",
    "EnsembleModule",
    "Evidence",
    "FVSBNModule",
    "FitResult",
    "Integer",
    "LeaveOneOutELBO",
    "NADEModule",
    "NanMasked",
    "Nominal",
    "OrderlessNADE",
    "OrderlessNADEModule",
    "Posterior",
    "RNADEModule",
    "Real",
    "SequenceModule",
    "fit",
    "fit_guide",
    "learn_edges",
    "load",
    "posterior",
    "register",
    "save",
]


def __getattr__(name: str) -> Any:
    if name != "TableDensity":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._tables.density import TableDensity

    return TableDensity
