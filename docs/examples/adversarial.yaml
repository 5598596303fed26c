# An overlay. With adversarial.py's folder on PYTHONPATH:
#   sedfbda fit --config best.yaml --config cpu.yaml --config adversarial.yaml --data.root DESED
adapt:
  model:
    init_args:
      terms:
        - class_path: adversarial.DomainAdversary
          init_args: {weight: 10}
