"""Keeps the interpreter's path out of asv's results, which it compares only where their environments' names agree."""

from asv.environment import ExistingEnvironment

ExistingEnvironment.name = "existing"
ExistingEnvironment.python = "same"
