"""Direct kernels for a CPU. The lanes of a vector run separate convolutions side by side."""
