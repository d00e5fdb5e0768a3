"""``python -m lightning_glorot``."""

from lightning_glorot.cli.main import main

if __name__ == "__main__":
    main()
