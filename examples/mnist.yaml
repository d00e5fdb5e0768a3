# glorot fit --config examples/mnist.yaml
# A narrow form of the paper's network, for a minute on a laptop.
model:
  class_path: lightning_glorot.MLP
  init_args:
    hidden_sizes: [256, 128, 128, 128, 128]
    lr: 0.1
data:
  class_path: lightning_glorot.MNISTDataModule
  init_args:
    batch_size: 100
trainer:
  max_epochs: 15
