site_name: leanseg
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Start: [index.md, install.md, tutorial.md]
  - Tasks:
      - custom-data.md
      - training.md
      - memory.md
      - networks.md
      - layer.md
      - convert.md
      - many-gpus.md
      - paper.md
      - deploy.md
      - measure.md
      - rounds.md
      - extend.md
  - Reference: [python.md, keys.md, configuration.md, datasets.md, loss.md, benchmarks.md, architecture.md]
