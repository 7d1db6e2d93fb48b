"""Write a new op from templates, for `workbench new`."""

from ._new import create, next_steps, plan_for
