# From the root of the checkout: conda env create --file environment.yml
name: cascade
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - aiohttp>=3.10
  - altair>=6.0
  - cloudpickle>=3.0
  - distributed>=2025.1
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.4
  - lazy-loader>=0.4
  - nbconvert>=7.16
  - numba>=0.65
  - numpy>=2.2
  - papermill>=2.6
  - pillow>=10.0
  - platformdirs>=4.2
  - polars>=1.44
  - pooch>=1.8
  - prometheus_client>=0.18
  - pydantic>=2.10
  - pyyaml>=6.0
  - rich>=14.0
  - tqdm>=4.66
  - typer>=0.16
  - vl-convert-python>=1.8
  - webencodings>=0.5.1
  - xopen>=2.1
  - pip
  - pip:
      - --editable .
      - vidur==0.0.26; sys_platform == "linux" and platform_machine == "x86_64"
