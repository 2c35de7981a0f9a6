site_name: stepstore
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/home_page.py]
extra_css: [site.css]
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from the internet.
  navigation_depth: 3

nav:
  - Home: index.md
  - tutorial.md
  - How to: [outcomes.md, circuits.md, tuning.md, truth.md, spans.md, judge.md, turns.md, steering.md, features.md]
  - Guides: [extraction.md, recording.md, chat.md, models.md, labels.md, reports.md, sharing.md]
  - Methods: [attribution.md, probes.md, edits.md, control.md, methods.md]
  - Studies: [studies.md, findings.md]
  - Reference: [reference.md, api.md, commands.md, format.md, benchmarks.md, CHANGELOG.md]
  - architecture.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            docstring_section_style: list
            show_labels: false
            filters: ["!^_"]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }
