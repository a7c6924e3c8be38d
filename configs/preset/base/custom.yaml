# @package _global_
# leanseg/engine/memory/planning/recipe.py chooses these.
loss:
  dice: auto
optim:
  lr: auto
  head_multiplier: auto
  classifier_gain: auto
  momentum: auto
  beta2: auto
  power: auto
  clip: auto
train:
  recalibrate: auto
