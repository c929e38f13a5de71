"""The back end of `torch.compile`: each pass of a model as one plan."""
