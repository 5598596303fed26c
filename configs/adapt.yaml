# Stage 2 of best.yaml alone, to adapt the model file in --model.weights to unlabelled recordings.
stage_2_of: best.yaml
seed_everything: 0
trainer:
  max_epochs: 8
