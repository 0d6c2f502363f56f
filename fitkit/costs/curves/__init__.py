"""Costs for curves through measured points."""
