"""Running over a whole data set: batches, epochs, callbacks and checkpoints."""
