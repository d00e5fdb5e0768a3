"""A fit from a LightningCLI config, for the command line and for sweeps."""
