"""Datacards of CMS Combine: the parser of their text, and the model that they define."""
