"""Find and read the files of a checkpoint. Nothing here knows an architecture or a quantization format."""
