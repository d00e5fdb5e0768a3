# --data datamodules/small_imagenet.yaml --data.source=PATH_OR_HUB_ID
class_path: lightning_glorot.SmallImageNetDataModule
init_args:
  batch_size: 10
