# To read the manual in a browser: mkdocs serve --config-file docs/mkdocs.yml
site_name: hvdtape
# The whole checkout, so that the README is the first page and links to the examples work.
docs_dir: ..
exclude_docs: |
  *
  !/*.md
  !/docs/*.md
  !/docs/*.png
  !/docker/*
  !/examples/*.py
  !/hvdtape/_cli/horovod_fixes.py
  !/LICENSE
  !/css/**
  !/img/**
  !/js/**
  !/assets/**
  !/search/**
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - Overview: README.md
  - Guide:
      - docs/install.md
      - docs/custom-loops.md
      - docs/fit.md
      - docs/data.md
      - docs/backups.md
      - docs/clusters.md
  - Going further:
      - docs/gpus.md
      - docs/verify.md
      - docs/compression.md
      - docs/large-models.md
      - docs/elastic.md
      - docs/strategies.md
      - docs/porting.md
  - Reference:
      - docs/api.md
      - docs/troubleshooting.md
      - docs/performance.md
      - docs/tested.md
      - Internals: docs/internals.md
      - CHANGELOG.md
      - CONTRIBUTING.md
