"""Averages of scalar measurements and combinations of estimates."""
