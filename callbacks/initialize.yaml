# --trainer.callbacks+=callbacks/initialize.yaml
class_path: lightning_glorot.Initialize
init_args:
  strategy: auto  # It leaves a healthy model alone.
