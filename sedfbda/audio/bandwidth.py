"""The warning for audio whose sample rate is too low for a model."""


def describe_missing_band(
    source_name: object, sample_rate: int, model_sample_rate: int, max_frequency: float
) -> str | None:
    """None if `sample_rate` holds all frequencies up to the model's `max_frequency`, in Hz."""
    if sample_rate / 2 >= max_frequency:
        return None
    return (
        f"{source_name}: the sample rate is {sample_rate} Hz, and the model's is {model_sample_rate} Hz. "
        f"The model uses frequencies from {sample_rate / 2:g} to {max_frequency:g} Hz that this audio lacks, "
        "so events may be missed or misclassified."
    )
