"""Label, score and event files, in and out. Nothing here knows of a corpus, or imports torch."""
