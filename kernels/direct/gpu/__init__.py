"""Depthwise kernels for work-groups. A work-item keeps a tile and its halo in registers."""
