"""flashbax's interface over jreplay's buffers. `jreplay.flashbax` has the public names."""
