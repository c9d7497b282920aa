"""What a cell can hold, and what its conditional distribution is."""

from .binary import Binary
from .conditional import Conditional
from .integer import Integer
from .noise import Noise, Uniforms
from .nominal import Nominal
from .real import Real
from .region import Region
from .schema import Schema
from .units import Units
from .variable import Variable

__all__ = [
    "Binary",
    "Conditional",
    "Integer",
    "Noise",
    "Nominal",
    "Real",
    "Region",
    "Schema",
    "Uniforms",
    "Units",
    "Variable",
]
