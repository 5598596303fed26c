# An overlay, last of all, for going on from the model in --model.weights after a round: a sixth of cpu.yaml's schedule.
trainer:
  max_epochs: 2
adapt:
  trainer:
    max_epochs: 1
