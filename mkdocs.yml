site_name: ortmodule
site_dir: build/site
use_directory_urls: false  # so that the pages open from the disk
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]

nav:
  - index.md
  - performance.md
  - Guides:
      - guides/trainer.md
      - guides/trl.md
      - guides/lightning.md
      - guides/sharding.md
      - guides/mixed-precision.md
      - guides/memory.md
      - guides/cuda-graphs.md
      - guides/onnx.md
      - guides/migration.md
      - guides/profiling.md
      - guides/troubleshooting.md
  - Reference:
      - reference/api.md
      - reference/settings.md
      - reference/wrapper.md
      - reference/compilation.md
      - reference/skipping.md
      - reference/limits.md
      - reference/models.md
      - reference/operators.md
      - reference/rules.md
  - Internals:
      - architecture.md
      - internals/kernels.md
      - internals/attention.md
      - internals/gpu.md
