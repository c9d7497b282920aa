site_name: pyro_ar
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/mathml.py]
nav:
  - Home: index.md
  - Tutorial:
      - tutorial.md
  - How-to:
      - filling-holes.md
      - finding-anomalies.md
      - synthetic-rows.md
      - checking-a-fit.md
      - asking-questions.md
      - measuring-next.md
      - learned-prior.md
      - missing-covariates.md
      - using-a-guide.md
      - learning-graphs.md
      - counterfactuals.md
      - sequences.md
      - encoders.md
      - examples.md
  - Reference:
      - models.md
      - orderless.md
      - bayesian-networks.md
      - tables.md
      - training.md
      - inference.md
      - pyro.md
      - guides.md
      - graph-search.md
      - environments.md
      - compatibility.md
      - architecture.md
      - api.md
  - Benchmarks:
      - Overview: benchmarks/index.md
      - benchmarks/likelihood.md
      - benchmarks/patches.md
      - benchmarks/orderless.md
      - benchmarks/speed.md
      - benchmarks/tables.md
      - benchmarks/intervals.md
      - benchmarks/times.md
      - benchmarks/missing.md
      - benchmarks/questions.md
      - benchmarks/awkward.md
      - benchmarks/sequences.md
      - benchmarks/guides.md
      - benchmarks/rows.md
      - benchmarks/networks.md
      - benchmarks/graphs.md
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
