# @package _global_
backbone:
  name: dinov2_small
optim: # DINOv2 has rules of its own, on any data
  lr: auto
  head_multiplier: auto
  layer_decay: auto
