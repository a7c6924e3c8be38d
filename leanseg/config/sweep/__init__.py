"""`--multirun`: Hydra's sweepers and launchers, with a process for each job and a closing table."""
