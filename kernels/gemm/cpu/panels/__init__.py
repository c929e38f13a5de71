"""The CPU kernel for channels-last results, which reads a filter that was packed beforehand."""
