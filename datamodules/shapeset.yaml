# --data datamodules/shapeset.yaml
class_path: lightning_glorot.ShapesetDataModule
init_args:
  batch_size: 10
