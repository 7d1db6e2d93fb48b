"""Plug our kernels into other libraries. Each module imports its library, so none is imported here."""
