"""`detect` on any number of recordings: resuming, sharing the work, and the files that result."""
