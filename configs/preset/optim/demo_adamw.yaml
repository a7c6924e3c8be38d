# @package optim
# From scratch, the backbone has as much to learn as the head.
lr: 0.0015
head_multiplier: 1
# With these two, so short a run learns the textures too.
momentum: 0.8
clip: 1
