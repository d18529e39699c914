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
  - docs/install.md
  - docs/gpus.md
  - docs/terms.md
  - Tutorial: docs/tutorial.md
  - docs/custom-loops.md
  - docs/fit.md
  - docs/fine-tuning.md
  - docs/data.md
  - docs/verify.md
  - docs/backups.md
  - docs/compression.md
  - docs/sharded-state.md
  - docs/elastic.md
  - docs/parallelism.md
  - docs/engines.md
  - docs/clusters.md
  - docs/porting.md
  - docs/performance.md
  - docs/pitfalls.md
  - docs/troubleshooting.md
  - docs/api.md
  - docs/api-horovod.md
  - docs/tested.md
  - Internals: docs/internals.md
  - CHANGELOG.md
  - CONTRIBUTING.md
