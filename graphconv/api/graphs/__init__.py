"""Graph and Model, and what their plans need beyond any plan."""
