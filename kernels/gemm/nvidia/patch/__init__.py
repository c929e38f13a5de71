"""Few channels on Hopper: a patch of the image is read once, and serves every tap."""
