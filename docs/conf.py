"""Builds the manual: `sphinx-build -W docs build/manual`."""

import inspect
import re
from typing import Any

from sphinx import addnodes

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
napoleon_use_param = False  # Keeps arguments that share a description on one line.
python_maximum_signature_line_length = 100


def constructor_of_layer(
    app: Any, what: str, name: str, value: Any, options: Any, signature: str | None, *_: Any
) -> tuple[str, None] | None:
    """Flax hides an NNX layer's arguments behind its metaclass, and adds some of its own to a Linen layer's."""
    if what != "class" or not any(base.__name__ == "Module" for base in value.__mro__):
        return None
    if signature == "()":  # The page hides the constructor, because a function makes these objects.
        return None
    arguments = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value.__init__).parameters.values()
        if each.name not in ("self", "parent", "name")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(arguments))), None


def hide_private_paths(app: Any, page: Any) -> None:
    """Some classes are only ever returned, and have no public path to import them from."""
    for path in [each for each in page.findall(addnodes.desc_addname) if "._src." in each.astext()]:
        path.parent.remove(path)


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", constructor_of_layer)
    app.connect("doctree-read", hide_private_paths)
