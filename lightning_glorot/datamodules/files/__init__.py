"""From a user's files to tensors: a source gives rows, which are decoded once and cached."""
