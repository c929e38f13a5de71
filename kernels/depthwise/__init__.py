"""Direct kernels for convolutions whose groups have one input channel each."""
