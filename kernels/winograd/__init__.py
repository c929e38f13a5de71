"""Winograd's minimal filtering: its matrices, and the kernel that applies them to tiles."""
