# @package optim
# From scratch, the backbone has as much to learn as the head.
lr: 0.002
head_multiplier: 1
