# --trainer.callbacks+=callbacks/saturation.yaml
class_path: lightning_glorot.SaturationMonitor
init_args:
  every_n_steps: null  # 0, 1, 2, 4, ... 512, then every 1,000
