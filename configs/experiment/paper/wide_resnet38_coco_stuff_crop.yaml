# @package _global_
# The central table: in-place, with the saving spent on the crop.
defaults:
  - paper/_recipe
  - override /backbone: wide_resnet38
  - override /data: coco_stuff
  - override /bn: inplace
data:
  batch: 5 # unconfirmed: 20 over four GPUs
  crop: 576 # unconfirmed
train:
  epochs: 30 # unconfirmed
