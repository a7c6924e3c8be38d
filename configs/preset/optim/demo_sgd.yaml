# @package optim
lr: 0.05
head_multiplier: 1
