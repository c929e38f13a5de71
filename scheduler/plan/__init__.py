"""Plans a task graph: edges, memory and queues. Nothing here touches a device."""
