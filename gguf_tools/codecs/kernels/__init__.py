"""Compiled loops. Importing one of these modules imports llvmlite, so callers import them on first use."""
