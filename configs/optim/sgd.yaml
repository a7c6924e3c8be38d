name: sgd
lr: 0.005
head_multiplier: 10
weight_decay: 0.0001
