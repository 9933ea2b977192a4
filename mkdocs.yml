site_name: alojax
site_description: Differentiable leave-one-out risk for penalized models, on JAX
exclude_docs: "*.py*"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
            extensions: [docs/reference/signatures.py]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Fit many models, on a GPU:
      - batch.md
      - accelerators.md
  - Use your own loss or penalty:
      - extending.md
  - Tune hyperparameters:
      - search.md
      - gradients.md
  - Choose a model:
      - models.md
      - classes.md
      - likelihoods.md
      - additive.md
      - nonconvex.md
      - data.md
      - sklearn.md
  - Estimate its error:
      - validation.md
      - metrics.md
      - reliability.md
      - subsets.md
  - Use the result:
      - answers.md
      - plots.md
  - Run large jobs:
      - scale.md
      - precision.md
      - benchmarks.md
  - How it works:
      - methods.md
      - accuracy.md
      - architecture.md
  - Reference:
      - reference/calls.md
      - reference/losses.md
      - reference/penalties.md
      - reference/kernels.md
      - reference/metrics.md
      - reference/plot.md
      - reference/sklearn.md
