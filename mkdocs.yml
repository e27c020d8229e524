site_name: reflectgym
site_description: Train language models to use tools with reinforcement learning
site_dir: build/docs
use_directory_urls: false  # so that the built pages open from disk
strict: true
exclude_docs: /scripts/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would be fetched from another site
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/scripts/source_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - concepts.md
  - How to:
      - how-to/tasks.md
      - how-to/tools.md
      - how-to/rewards.md
      - how-to/environment.md
      - how-to/algorithm.md
      - how-to/train.md
      - how-to/build-on-runs.md
      - how-to/evaluate.md
      - how-to/served-models.md
      - how-to/resume.md
      - how-to/compare.md
      - how-to/use.md
      - how-to/gpus.md
      - how-to/other-trainers.md
      - how-to/retrieval.md
      - how-to/autoact.md
      - how-to/baselines.md
  - Environments:
      - envs/index.md
      - envs/toolworld.md
      - envs/hotpotqa.md
      - envs/musique.md
      - envs/qa.md
      - envs/scienceqa.md
      - envs/gsm8k.md
      - envs/bfcl.md
      - envs/bfcl_multi_turn.md
      - envs/workbench.md
      - envs/custom.md
      - envs/mixture.md
  - Results:
      - results/index.md
      - results/training.md
      - results/algorithms.md
      - results/reflection.md
      - results/agents.md
      - results/qa.md
      - results/bfcl-multi-turn.md
      - results/retrieval.md
      - results/performance.md
      - results/intervals.md
  - Reference:
      - reference/api.md
      - reference/types.md
      - reference/toolenv.md
      - reference/commands.md
      - reference/settings.md
      - reference/episodes.md
      - reference/rewards.md
      - reference/tools.md
      - reference/training.md
      - reference/algorithms.md
      - reference/autoact.md
      - reference/retrievers.md
      - reference/metrics.md
      - reference/comparisons.md
      - reference/run-folder.md
      - reference/limits.md
      - reference/methods.md
