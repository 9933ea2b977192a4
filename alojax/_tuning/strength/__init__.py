"""The search for one strength, the check of its choice, and the ways to evaluate one problem at many strengths."""
