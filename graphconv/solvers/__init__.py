"""The algorithms: pure functions from a convolution to its nodes."""
