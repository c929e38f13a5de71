"""`graphconv selftest`: proves a device against NumPy, with no test dependencies."""
