"""The site's settings. Build it with `sphinx-build -W docs build/docs`."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
_DROP_INS = "vision", "transformers", "ms_deform_attn", "mmcv"
PUBLIC_MODULES = "roikernels", "roikernels.torch", *[f"roikernels.torch.{n}" for n in _DROP_INS]

project = "roikernels"
release = import_module("roikernels").__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
nitpicky = True
smartquotes = False  # the docstrings quote Python strings
myst_heading_anchors = 3

# `roi_align` links to that function. `boxes` and other libraries' names have nothing to link to.
default_role = "py:obj"
nitpick_ignore_regex = [("py:obj", r"(?!roikernels\.).*")]
add_module_names = False
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
# The docstrings give types in words, such as "int or one per axis", which name nothing to link to.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"  # it loads nothing from another host
html_show_copyright = html_copy_source = False


def escape_starred_axes(app, what, name, obj, options, lines):
    """The star of (N, C, *spatial) would begin an emphasis."""
    lines[:] = [line if ">>>" in line else line.replace(", *", r", \*") for line in lines]


def skip_tuple_fields(app, what, name, obj, skip, options):
    """A named tuple's own docstring describes its fields."""
    return skip or (obj.__doc__ or "").startswith("Alias for field number")


def require_public_names(app, env):
    """Autodoc silently leaves out a name that has no docstring."""
    documented = env.get_domain("py").objects
    names = [f"{path}.{name}" for path in PUBLIC_MODULES for name in import_module(path).__all__]
    if missing := [name for name in names if name not in documented]:
        raise LookupError(f"the API reference lacks {', '.join(missing)}")


def setup(app):
    app.connect("autodoc-process-docstring", escape_starred_axes)
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("env-check-consistency", require_public_names)
