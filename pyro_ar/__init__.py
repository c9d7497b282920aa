"""Autoregressive density models for Pyro: FVSBN, NADE, RNADE and Bayesian networks."""

from ._models.ensemble import Ensemble, EnsembleModule
from ._models.fvsbn import FVSBN, FVSBNModule
from ._models.module import register
from ._models.nade import NADE, NADEModule
from ._models.rnade import RNADE, RNADEModule
from ._training.descent import FitResult
from ._training.fit import fit
from ._variables import Binary, Integer, Nominal, Real
