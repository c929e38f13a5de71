"""Runs schedules on a device: bindings, transfers, memory and the line of calls."""
