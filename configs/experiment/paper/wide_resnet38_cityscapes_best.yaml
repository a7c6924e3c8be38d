# @package _global_
# One of the best runs. That it used the synchronised norm is unconfirmed.
defaults:
  - paper/_recipe
  - override /backbone: wide_resnet38
  - override /data: cityscapes
  - override /bn: inplace_sync
data:
  batch: 3 # unconfirmed: 12 over four GPUs
  crop: 872 # unconfirmed
  class_uniform: 1.0 # unconfirmed for this run
train:
  epochs: 360 # unconfirmed
