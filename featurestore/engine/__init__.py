"""What a build asks of an engine, and the engine that answers on this machine."""
