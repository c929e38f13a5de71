"""OpenCL C sources, with the typed Python that turns each into a task-graph node."""
