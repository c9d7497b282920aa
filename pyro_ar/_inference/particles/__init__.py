"""Sequential Monte Carlo: the solver for hidden cells that cannot be summed out."""
