"""What `plan.debug` returns."""
