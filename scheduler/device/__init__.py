"""Chooses, describes and compiles for a device."""
