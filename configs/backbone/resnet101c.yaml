name: resnet101c
