# @package _global_
# The central table: in-place, with the saving spent on the crop.
defaults:
  - paper/_recipe
  - override /backbone: wide_resnet38
  - override /data: cityscapes
  - override /bn: inplace
data:
  batch: 5 # unconfirmed: 20 over four GPUs
  crop: 640 # unconfirmed
train:
  epochs: 180 # unconfirmed
