# Stands for ~backbone. The defaults list reads this group's choice, so it needs one.
