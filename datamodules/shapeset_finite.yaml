# --data datamodules/shapeset_finite.yaml
class_path: lightning_glorot.ShapesetDataModule
init_args:
  train_size: 100000
  batch_size: 10
