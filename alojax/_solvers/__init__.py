"""The solvers, the optimality test, and the `LocalModel` around a solution."""
