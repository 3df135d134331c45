"""Eigensolvers, written once for both backends."""
