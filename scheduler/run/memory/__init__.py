"""The pool, and the allocations, constants and results that it holds."""
