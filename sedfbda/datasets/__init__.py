"""Getting data: DESED's archives, and soundscapes mixed from isolated sounds."""
