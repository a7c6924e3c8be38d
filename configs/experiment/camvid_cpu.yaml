# @package _global_
# CamVid on a CPU: 500 steps of 8×256×256, beside the twin. Needs data.root.
defaults:
  - override /model: deeplab_plus
  - override /backbone: resnet18
  - override /data: camvid
data:
  crop: 256
  batch: 8
optim:
  lr: 0.0007
  head_multiplier: 3
train:
  steps: 500
  validate_every: 100
baseline: train
