"""Factor a Hessian once, then solve with it."""
