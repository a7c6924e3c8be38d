# @package _global_
# The central table: in-place and synchronised, with the larger crop.
defaults:
  - paper/_recipe
  - override /backbone: wide_resnet38
  - override /data: coco_stuff
  - override /bn: inplace_sync
data:
  batch: 5 # unconfirmed: 20 over four GPUs
  crop: 576 # unconfirmed
train:
  epochs: 30 # unconfirmed
