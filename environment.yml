# From a checkout: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: evalshard
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  # Snakemake and its plugins are not on conda-forge; pyproject.toml names them.
  - pip:
      - .[example]
