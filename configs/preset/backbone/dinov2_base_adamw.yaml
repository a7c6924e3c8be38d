# @package optim
# DINOv2 has rules of its own, on any data.
lr: auto
head_multiplier: auto
layer_decay: auto
