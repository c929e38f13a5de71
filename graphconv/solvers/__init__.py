"""One file per algorithm. Each emits a task graph and knows nothing of queues."""
