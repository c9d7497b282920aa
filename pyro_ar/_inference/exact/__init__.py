"""Solvers that sum hidden cells out exactly."""
