"""A million rows against ten million events: point-in-time lookups and windows."""
