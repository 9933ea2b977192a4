"""What the held-out fits say about new rows: attribution, prediction intervals and conformal quantiles."""
