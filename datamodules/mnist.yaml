# --data datamodules/mnist.yaml
class_path: lightning_glorot.MNISTDataModule
init_args:
  batch_size: 10
