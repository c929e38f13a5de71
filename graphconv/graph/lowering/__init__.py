"""From a dataflow to a task graph. Nothing here touches a device."""
