name: inplace
