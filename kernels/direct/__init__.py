"""Convolutions without a matrix product: depthwise ones, and on a CPU those of few channels."""
