# --data datamodules/images.yaml --data.source=PATH_OR_HUB_ID
class_path: lightning_glorot.ImageDataModule
init_args:
  image_size: 32
  batch_size: 10
