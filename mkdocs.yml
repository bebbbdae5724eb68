site_name: hf_parallel
site_description: Tensor, sequence, context, pipeline and data parallelism for the Hugging Face Trainer
site_dir: build/site
strict: true
use_directory_urls: false # so that the built pages open without a server
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The source is read and never imported, so the build needs no torch.
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - how-to/existing-scripts.md
      - how-to/trl.md
      - how-to/own-loss.md
      - how-to/migrate.md
      - how-to/choose-a-layout.md
      - how-to/watch-a-run.md
      - how-to/optimizers.md
      - how-to/activation-memory.md
      - how-to/recipes.md
      - how-to/quantization.md
      - how-to/checkpoints.md
      - how-to/whole-weights.md
      - how-to/accelerate-loop.md
      - how-to/clusters.md
      - how-to/plans.md
      - how-to/troubleshooting.md
  - Concepts:
      - concepts/layouts.md
      - concepts/data-parallel.md
      - concepts/tensor-parallel.md
      - concepts/context-parallel.md
      - concepts/pipeline-parallel.md
      - concepts/expert-parallel.md
      - concepts/gpus.md
      - concepts/design.md
  - Reference:
      - reference/configuration.md
      - reference/api.md
      - reference/building-blocks.md
      - reference/plan.md
      - reference/verify.md
      - reference/check.md
      - reference/limits.md
      - reference/models.md
      - reference/checkpoint-format.md
      - reference/performance.md
      - reference/benchmarks.md
