"""Graphs of many operations: their passes, and their way down to one task graph."""
