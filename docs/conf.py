"""The Sphinx configuration. Build the site with `sphinx-build -W docs build/site`."""

import sys
from pathlib import Path

import fitkit

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "fitkit"
release = fitkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated_pages"]
html_theme, html_show_copyright = "furo", False
smartquotes = False  # Quotation marks in docstrings delimit string values.
myst_heading_anchors = 3
default_role = "literal"  # Docstrings quote code with single backticks.
autodoc_typehints = "none"  # The NumPy sections of the docstrings give the types.
autodoc_inherit_docstrings = False  # Otherwise every PDF repeats the documentation of PDF.shape.
autodoc_member_order = "bysource"
# Types are prose, so they are shown as text and not resolved as references.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
