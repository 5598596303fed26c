# An overlay: log the run to Weights & Biases. Without a login it stays offline. No audio is uploaded.
trainer:
  logger:
    class_path: sedfbda.callbacks.dashboard.RunLogger
    init_args:
      project: sedfbda
