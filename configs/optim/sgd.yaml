name: sgd
lr: 0.005
head_multiplier: 10
weight_decay: 0.0001
# Stated, so that a repeat with optim=sgd leaves behind what was chosen for AdamW.
classifier_gain: 1
layer_decay: 1
momentum: 0.9
power: 0.9
clip: 0
