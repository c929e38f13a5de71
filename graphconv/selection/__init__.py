"""Choosing a solver and its configuration."""
