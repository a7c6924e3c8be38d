# @package optim
# From scratch, the backbone has as much to learn as the head.
lr: 0.0015
head_multiplier: 1
# The textures are learnt all at once, at a step that chance decides. These two bring it forward.
momentum: 0.8
clip: 1
