"""Reading files of weights, ours and those of other projects."""
