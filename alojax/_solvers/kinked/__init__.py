"""Losses with a kink, and structured penalties that have a prox."""
