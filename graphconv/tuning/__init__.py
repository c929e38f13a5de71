"""Measuring solvers on the device, and the records of what was measured."""
