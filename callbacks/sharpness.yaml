# --trainer.callbacks+=callbacks/sharpness.yaml
class_path: lightning_glorot.SharpnessMonitor
init_args:
  every_n_steps: null  # 0, 1, 2, 4, ... 512, then every 1,000
