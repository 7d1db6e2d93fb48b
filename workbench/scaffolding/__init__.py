"""Write a new op from templates, and find one that was written outside the package."""
