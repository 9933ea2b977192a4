"""Searches for hyperparameters: `path`, `tune`, `tune_each`, `grid` and `nested`.

Throughout, a *cost* is a risk, signed so that lower is better. A *trial* is one model that a search has evaluated,
usually by ALO. To *check* it is to refit rows until its risk is within a tolerance of exact leave-one-out. Its *floor*
is a low estimate of that exact cost. Distances between strengths are in *decades*, or factors of 10.
"""
