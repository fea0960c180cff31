# `make docs` builds this into site/. docs/hooks.py adds the parts that come from the repository and the code.
site_name: harness-gym
site_description: Train LLM agents inside the real harnesses they will be used in.
strict: true
use_directory_urls: false # So that site/index.html opens without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - quickstart.md
  - concepts.md
  - Guides:
      - guides/tasks.md
      - guides/tables.md
      - guides/repositories.md
      - guides/policies.md
      - guides/models.md
      - guides/rollouts.md
      - guides/evaluate.md
      - guides/train.md
      - guides/branching.md
      - guides/sft-data.md
      - guides/own-agent.md
      - guides/serve.md
      - guides/scale.md
      - guides/extend.md
      - guides/add-a-harness.md
      - guides/self-improvement.md
      - guides/other-trainers.md
      - guides/tinker.md
  - Notebooks:
      - notebooks/by-hand.ipynb.md
      - notebooks/compare-harnesses.ipynb.md
      - notebooks/train.ipynb.md
  - Envs:
      - envs/index.md
      - envs/harnesses.md
      - envs/terminal.md
      - envs/gui.md
  - Sandboxes:
      - sandboxes/index.md
      - sandboxes/images.md
      - sandboxes/docker.md
      - sandboxes/kubernetes.md
      - sandboxes/security.md
  - Benchmarks:
      - benchmarks/bundled.md
      - benchmarks/harbor.md
      - benchmarks/public.md
  - Reference:
      - Overview: reference/index.md
      - reference/envs.md
      - reference/tasks.md
      - reference/sandboxes.md
      - reference/wrappers.md
      - reference/policies.md
      - reference/rollouts.md
      - reference/evaluation.md
      - reference/train.md
      - reference/integrations.md
      - reference/cli.md
      - reference/formats.md
  - results.md
  - status.md
  - repository/CHANGELOG.md
  - contributing.md

theme:
  name: material
  font: false # Material would fetch its fonts from Google.
  features: [content.code.copy, navigation.footer, navigation.top, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As GitHub makes anchors.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [dataclasses, docs/hooks.py]
            members: false # Each entry lists its own, so that internals stay out.
            group_by_category: false
            heading_level: 3
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            show_labels: false
            show_symbol_type_heading: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 88
            docstring_section_style: list
            docstring_options:
              ignore_init_summary: true
              warn_missing_types: false
