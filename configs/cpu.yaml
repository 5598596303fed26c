# An overlay for any recipe: a smaller network, coarser features and a short schedule, for a few CPU cores.
model:
  init_args:
    architecture:
      filters: [16, 32, 32, 64, 64, 64]
      activation: relu
      dropout: 0.0
      rnn_size: 64
      head_dropout: 0.2
    learning_rate: 0.003
    ramp_share: 0.1
    teacher_decay: 0.99
data:
  front_end:
    hop: 1024
    hops_per_frame: 1
    n_mels: 64
trainer:
  accelerator: cpu
  max_epochs: 14
adapt:
  trainer:
    max_epochs: 5
