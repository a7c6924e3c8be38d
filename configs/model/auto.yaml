# The U-Net, unless init= names another head
name: auto
