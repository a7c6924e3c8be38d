# Your own module: add +model.network._target_=package.Class and its arguments
name: custom
network: {}
