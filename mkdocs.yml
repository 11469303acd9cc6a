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

# docs/site_hooks.py makes index.md, zh-CN.md, changelog.md and the API reference.
nav:
  - Overview: index.md
  - 简体中文: zh-CN.md
  - Guides:
      - guides/models.md
      - guides/training.md
      - guides/meshes.md
      - guides/fine-tuning.md
      - guides/paddlenlp.md
      - guides/checkpoints.md
      - guides/long-runs.md
      - guides/memory.md
      - guides/speed.md
      - guides/ascend.md
      - guides/new-chip.md
      - guides/writing-a-backend.md
  - Reference:
      - reference/glossary.md
      - reference/models.md
      - reference/finetune-command.md
      - reference/memory-command.md
      - reference/layers.md
      - reference/gradients.md
      - reference/meshes.md
      - reference/sharding.md
      - reference/operations.md
      - reference/fine-tuning.md
      - reference/paddlenlp.md
      - reference/paddleformers.md
      - reference/checkpoints.md
      - reference/checkpoint-commands.md
      - reference/rescue.md
      - reference/checkpoint-format.md
      - reference/offloading.md
      - reference/launcher.md
      - reference/record.md
      - reference/testing.md
      - reference/profile-and-replay.md
      - reference/performance.md
      - reference/selection.md
      - reference/backends.md
      - reference/emulator.md
      - reference/backend-contract.md
      - reference/conformance.md
      - reference/patch-tables.md
  - The project:
      - architecture.md
      - compatibility.md
      - changelog.md
