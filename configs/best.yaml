# The recommended recipe. It departs from the paper: docs/results.md gives the reasons.
seed_everything: 0
model:
  class_path: sedfbda.MeanTeacherModule
  init_args:
    architecture:
      heads: fb
      activation: relu
      dropout: 0.1
      head_dropout: 0.2
      scaling: window
    augmentation: &augmentation
      shift: 0.15
      filter_db: 6
      band_shift: 1.5
      superposition: 0.5
    ambience:
      reverb: 0.2
      background: 0.5
    distortion: &distortion
      stretch: 0.35
      jitter: 1
      warp: 0.047
      ripple_db: 4
      swell_db: 5
      contrast: 0.3
    use_unlabeled: false
    learning_rate: 0.003
    muon_rate: 0.008
    ramp_share: 0.1
    anneal_share: 0.3
    teacher_snr_db: null
data:
  batch:
    unlabeled: 6
trainer:
  max_epochs: 80
adapt:
  model:
    class_path: sedfbda.AdaptationModule
    init_args:
      self_training: true
      event_weight: 100
      active_weight: 0
      inactive_weight: 0
      augmentation: *augmentation
      ambience:
        reverb: 0.4
        background: 0.5
      distortion: *distortion
      teacher_decay: 0.97
      learning_rate: 0.003
      muon_rate: 0.008
      anneal_share: 0.6
  trainer:
    max_epochs: 40
    callbacks:
      - class_path: sedfbda.callbacks.PseudoLabelRefinement
      - class_path: sedfbda.callbacks.TargetStatistics
