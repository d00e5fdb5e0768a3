"""From a model and a batch to a Snapshot, with or without a Trainer."""
