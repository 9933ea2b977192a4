"""From an optimum to held-out predictions and their risk."""
