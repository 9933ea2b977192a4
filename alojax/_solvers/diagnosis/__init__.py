"""Diagnosis of a failed fit from its data, on the host, for the text of a warning."""
