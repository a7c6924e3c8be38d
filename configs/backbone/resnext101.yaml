name: resnext101
