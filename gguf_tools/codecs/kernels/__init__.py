"""Compiled loops. Importing one of these modules imports numba, so callers import them on first use."""
