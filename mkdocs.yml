site_name: selfhealing
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
exclude_docs: |
  *.py
  __pycache__
  templates/
extra_css: [manual.css]
nav:
  - Start: index.md
  - Tutorials:
      - tutorial-healing.md
      - tutorial-quantised.md
      - tutorial-monitor.md
      - tutorial-evaluation.md
      - tutorial-fairness.md
  - Guides:
      - models.md
      - healing.md
      - monitoring.md
      - faults.md
      - threats.md
      - attacks.md
      - experiments.md
      - reports.md
      - text.md
      - requirements.md
      - retention.md
      - plugins.md
      - theory.md
  - Results:
      - Healing: results-healing.md
      - Monitoring: results-monitoring.md
      - Evaluation: results-evaluation.md
      - Texts: results-text.md
      - Requirements: results-requirements.md
      - Retention: results-retention.md
      - The papers: papers.md
  - Reference:
      - api.md
      - reference/commands.md
      - reference/keys.md
      - reference/plugins.md
      - reference/methods.md
      - reference/claims.md
      - architecture.md
      - glossary.md
