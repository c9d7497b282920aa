"""What a posterior is asked for, worked out from the solvers' solutions."""
