"""The methods of `Graph`: each checks its arguments, and adds a few primitives."""
