# --data datamodules/cifar10.yaml
class_path: lightning_glorot.CIFAR10DataModule
init_args:
  batch_size: 10
