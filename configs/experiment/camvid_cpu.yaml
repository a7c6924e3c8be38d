# @package _global_
# CamVid on a CPU: 500 steps of 8×256×256, beside the twin. Needs data.root.
defaults:
  - override /model: deeplab_plus
  - override /backbone: resnet18
  - override /data: camvid
data:
  crop: 256
  batch: 8
  class_uniform: 0.5 # with this and Dice, a short run learns poles, people and cyclists too
loss:
  dice: 1.0
optim:
  lr: 0.001
  head_multiplier: 2
  classifier_gain: auto # as for data=custom
  momentum: auto
  beta2: auto
  power: auto
  clip: auto
train:
  recalibrate: auto
  steps: 500
  validate_every: 125
baseline: train
