name: resnet101
