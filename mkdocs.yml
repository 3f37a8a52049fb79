site_name: numpyro_mmd
site_description: Robust regression for any NumPyro model
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Getting started: index.md
  - Using it:
      - From MLE, SVI or MCMC: migrating.md
      - Uncertainty and diagnostics: uncertainty.md
      - Writing a simulator: simulators.md
      - Kernels: kernels.md
      - θ̂ or θ̃: estimators.md
      - Supported models: models.md
      - Limits: limits.md
  - Reference:
      - API: api.md
      - Method: method.md
      - Architecture: architecture.md
  - Measurements:
      - Accuracy: accuracy.md
      - The paper's study: paper.md
      - Speed and scale: performance.md
