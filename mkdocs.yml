site_name: pyro_ar
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/mathml.py]
nav:
  - index.md
  - models.md
  - training.md
  - pyro.md
  - guides.md
  - encoders.md
  - inference.md
  - bayesian-networks.md
  - learning-graphs.md
  - tables.md
  - filling-holes.md
  - finding-anomalies.md
  - synthetic-rows.md
  - examples.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/likelihood.md
      - benchmarks/orderless.md
      - benchmarks/speed.md
      - benchmarks/missing.md
      - benchmarks/awkward.md
      - benchmarks/questions.md
      - benchmarks/guides.md
      - benchmarks/networks.md
      - benchmarks/graphs.md
      - benchmarks/tables.md
  - environments.md
  - compatibility.md
  - architecture.md
  - api.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            inherited_members: true
            filters: ["!^_"]
