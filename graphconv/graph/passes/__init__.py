"""Rewrites of a dataflow that keep its outputs."""
