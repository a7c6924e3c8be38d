# Chosen to suit the head, the first weights and train.time
name: auto
