site_name: diskreplay
site_description: A replay buffer and dataset store for reinforcement learning that lives on disk
use_directory_urls: false  # so that the built pages also open straight from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false  # the theme would fetch its fonts from the internet
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - install.md
      - tutorial.md
      - recipes.md
      - limits.md
  - Record and sample:
      - recording.md
      - teleoperation.md
      - sampling.md
      - transforms.md
      - beyond-ram.md
  - Datasets:
      - importing.md
      - saved-objects.md
      - lerobot.md
      - ros-bags.md
      - exporting.md
      - editing.md
      - versions.md
      - inspecting.md
      - merging.md
      - viewer.md
  - Storage:
      - cameras.md
      - hdf5.md
      - object-storage.md
      - guarantees.md
      - concurrency.md
      - performance.md
  - Integrations:
      - gymnasium.md
      - pytorch.md
      - trainers.md
      - stable-baselines3.md
      - ray.md
  - Reference:
      - reference/stores.md
      - reference/sampling.md
      - reference/datasets.md
      - reference/integrations.md
      - reference/errors.md
      - reference/import-rules.md
      - reference/commands.md
      - format.md
      - changelog.md
  - Contributing:
      - architecture.md
      - contributing.md
      - glossary.md
