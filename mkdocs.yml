site_name: evtrain
strict: true
# Plain file names, so that the site can be read from a folder.
use_directory_urls: false
hooks: [scripts/site_pages.py]

theme:
  name: material
  font: false  # the theme's fonts would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - training.md
      - migrating.md
      - fine-tuning.md
      - pretrained.md
      - export.md
      - logging.md
      - checkpoints.md
      - everyday.md
      - recipes.md
      - ranks.md
      - sharding.md
      - tensor-parallel.md
      - speed.md
      - capture.md
      - float8.md
      - research.md
      - packs.md
      - debugging.md
      - examples.md
  - Reference:
      - glossary.md
      - signals.md
      - api-evtrain.md
      - api-packs.md
      - api-events.md
      - api-pack-authors.md
      - checkpoint-format.md
      - trace-format.md
      - benchmarks.md
      - CHANGELOG.md
  - Development:
      - architecture.md
      - contributing.md
