"""`listen`: from a microphone, a pipe, a file or a URL to events as they happen."""
