site_name: numpyro_mmd
site_description: Robust regression for any NumPyro model
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              warnings: false
            extensions: [griffe_sphinx, "docs/hooks.py:PublicOnly"]
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_submodules: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Getting started: index.md
  - Using it:
      - From a formula to a table: formulas.md
      - Spread, extra zeros and survival: parts.md
      - From MLE, SVI or MCMC: migrating.md
      - Uncertainty and diagnostics: uncertainty.md
      - Checks and warnings: checks.md
      - Clusters, tests and comparison: analysis.md
      - Saving a fit: saving.md
      - Multilevel models: multilevel.md
      - Time series: series.md
      - Wrong covariates and near outliers: leverage.md
      - Writing a simulator: simulators.md
      - Kernels: kernels.md
      - θ̂ or θ̃: estimators.md
      - Supported models: models.md
      - Limits: limits.md
  - Reference:
      - API: api.md
      - The estimator: method.md
      - The defaults: defaults.md
      - Special models: special.md
      - Families: families.md
      - The file format: format.md
      - Architecture: architecture.md
  - Measurements:
      - Accuracy: accuracy.md
      - The paper's study: paper.md
      - Speed and scale: performance.md
