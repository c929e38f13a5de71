"""Worker threads, and waiting for them from any event loop or none."""
