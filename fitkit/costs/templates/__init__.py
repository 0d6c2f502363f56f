"""The statistical errors of templates in binned and unbinned costs."""
