"""Plans and runs graphs of OpenCL kernels. Knows nothing of convolution."""
