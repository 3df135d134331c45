"""Plots of an ordination, and an interactive page with its tests and diagnosis."""
