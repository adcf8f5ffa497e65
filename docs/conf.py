from ckarray import __version__

project = "ckarray"
release = __version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]

myst_heading_anchors = 3  # the anchors that a git host makes, so that one link serves both
default_role = "py:obj"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"  # the docstrings give the types in words
numpydoc_show_class_members = False

html_theme = "alabaster"
html_theme_options = {"page_width": "1200px", "body_max_width": "auto"}
html_show_copyright = False
