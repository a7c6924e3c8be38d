"""Training, prediction and memory planning, and the files that a run stores."""
