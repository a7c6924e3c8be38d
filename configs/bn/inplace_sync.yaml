# Statistics over the batches of all ranks
name: inplace_sync
