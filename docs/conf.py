"""Builds the manual: `sphinx-build -W docs build/manual`."""

import te_cgemm

project, release = "te_cgemm", te_cgemm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
default_role = "literal"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give shapes and shardings, which say more.
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 100
