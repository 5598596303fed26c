"""Event F1, segment F1 and PSDS; tuning decoders for them; and their uncertainty."""
