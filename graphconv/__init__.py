"""Convolution for any OpenCL device, awaited from Python."""
