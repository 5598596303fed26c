# An overlay, after cpu.yaml, for calls of 30-200 ms such as bird syllables: 8 ms frames and a 20 ms collar.
data:
  front_end:
    sample_rate: 32000
    n_fft: 512
    hop: 256
    hops_per_frame: 1
    n_mels: 48
    f_min: 400
    window_seconds: 1.5
  collars:
    onset: 0.02
    offset: 0.02
