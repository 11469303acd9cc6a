site_name: vendor_layers
site_description: The device-backend layer for PaddlePaddle
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, never imported
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "^__init__$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# docs/site_hooks.py makes index.md, zh-CN.md and the API reference.
nav:
  - Overview: index.md
  - 简体中文: zh-CN.md
  - Three paths:
      - Fine-tune a published model: fine-tuning.md
      - Will it run on Ascend?: ascend.md
      - Bring up a new chip: new-chip.md
  - Models:
      - models.md
      - meshes.md
      - paddlenlp.md
      - operations.md
      - checkpoints.md
      - long-runs.md
      - speed.md
      - performance.md
  - Devices:
      - selection.md
      - backends.md
      - emulator.md
      - writing-a-backend.md
      - kit.md
      - patch-tables.md
  - The project:
      - architecture.md
      - compatibility.md
