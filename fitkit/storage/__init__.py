"""Saving and loading, in a JSON format that holds no code."""

lazy from fitkit.storage.files import SavedObjects, load, save

__all__ = ["SavedObjects", "load", "save"]
