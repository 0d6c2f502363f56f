"""NumPy executors. They need no compilation, and are the reference implementation for the backends."""
