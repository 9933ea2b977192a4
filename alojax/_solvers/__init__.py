"""From a problem to its optimum, and to the `LocalModel` around it."""
