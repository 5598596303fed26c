# Table 1, "+ DA". Every value that is not set here defaults to the paper's.
seed_everything: 0
data:
  synthetic_hold_out: 0.2 # selects the epoch, as in the 2020 baseline
model:
  class_path: sedfbda.MeanTeacherModule
  init_args:
    architecture:
      heads: sed
adapt:
  model:
    class_path: sedfbda.AdaptationModule
  trainer:
    callbacks:
      - class_path: sedfbda.callbacks.PseudoLabelRefinement
