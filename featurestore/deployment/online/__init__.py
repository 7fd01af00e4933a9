"""Features by key: publishing history to an online store, reading it back, and answering over HTTP."""
