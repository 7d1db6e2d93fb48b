# The same environment as `make`, through conda-forge. The dependencies are listed in pyproject.toml.
name: kernel-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev,ray]
