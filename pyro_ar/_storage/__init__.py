"""Saving and loading."""

from .files import load, save

__all__ = ["load", "save"]
