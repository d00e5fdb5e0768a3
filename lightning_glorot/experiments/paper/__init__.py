"""All the experiments of Glorot and Bengio (2010)."""
