"""Write a new op from templates, and find one that was written outside the package."""

from ._new import create, next_steps, plan_for
