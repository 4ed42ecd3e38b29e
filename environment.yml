# From the root of the checkout: conda env create --file environment.yml
name: cascade
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - altair>=6.0
  - jupyterlab>=4.4
  - numba>=0.65
  - numpy>=2.2
  - platformdirs>=4.2
  - polars>=1.44
  - pydantic>=2.10
  - pyyaml>=6.0
  - rich>=14.0
  - tqdm>=4.66
  - typer>=0.16
  - vl-convert-python>=1.8
  - pip
  - pip:
      - --editable .
