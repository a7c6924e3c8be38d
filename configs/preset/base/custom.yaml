# @package _global_
# network.py and recipe.py in leanseg/engine/memory/planning/ choose these.
model:
  name: auto
backbone:
  name: auto
loss:
  dice: auto
optim:
  lr: auto
  layer_decay: auto
  head_multiplier: auto
  classifier_gain: auto
  momentum: auto
  beta2: auto
  power: auto
  clip: auto
train:
  recalibrate: auto
