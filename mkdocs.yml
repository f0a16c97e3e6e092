site_name: flatstep
site_description: PyTorch optimizers that evaluate the gradient at a perturbed point
strict: true
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options: { warn_unknown_params: false }
nav:
  - Quick start: index.md
  - Library:
      - choosing.md
      - loop.md
      - frameworks.md
      - recipes.md
      - migration.md
      - methods.md
      - curvature.md
      - guarantees.md
      - extending.md
      - api.md
  - Command line:
      - train.md
      - data.md
      - prediction.md
      - sweeps.md
      - reproducing.md
  - Results:
      - tuning.md
      - performance.md
  - architecture.md
