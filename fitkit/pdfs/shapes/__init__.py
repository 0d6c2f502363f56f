"""The built-in shapes, by family."""
