site_name: pyro_rbm
site_description: Restricted Boltzmann machines and deep belief nets as Pyro models
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [tables.css]
hooks: [docs/mathml.py]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            merge_init_into_class: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Manual:
      - models.md
      - sampling.md
      - diagnostics.md
      - training.md
      - equilibrium.md
      - likelihood.md
      - dbn.md
      - data.md
      - pyro-models.md
      - scikit-learn.md
      - gpu.md
      - distributed.md
      - limits.md
  - Measurements:
      - performance.md
      - results/index.md
      - results/equilibrium.md
      - results/likelihood.md
      - results/diagnostics.md
      - results/dbn.md
      - results/data.md
      - results/pyro-models.md
  - Reference:
      - architecture.md
      - api.md
