name: resnext152
