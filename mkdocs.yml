site_name: selfhealing
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            docstring_section_style: list
nav:
  - Start: index.md
  - Your own model: own-model.md
  - Healing: healing.md
  - Published models: published-models.md
  - Other kinds of model: other-models.md
  - Threats and numbers: threats.md
  - Attacks and diagnostics: attacks.md
  - Experiments:
      - Robustness: experiments.md
      - Language models: text.md
      - Retention: retention.md
      - Requirements: requirements.md
  - Reports and the gate: reports.md
  - Plugins: plugins.md
  - Theory:
      - Control: theory.md
      - Retention: theory-retention.md
      - Requirements: theory-requirements.md
  - Results: results.md
  - Results for healing: results-healing.md
  - Results for corruptions: results-corruptions.md
  - Results for texts: results-text.md
  - Results for retention: results-retention.md
  - Results for requirements: results-requirements.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - Python API: api.md
  - Glossary: glossary.md
