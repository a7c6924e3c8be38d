# Statistics over the batches of all ranks
name: standard_sync
