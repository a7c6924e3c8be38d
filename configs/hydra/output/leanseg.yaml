# @package hydra
# An empty folder leaves the choice to out=, or to the command.
run:
  dir: ""
sweep:
  dir: ""
  subdir: ${hydra.job.num}
