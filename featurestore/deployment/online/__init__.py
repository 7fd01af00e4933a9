"""Publishing history to an online store, and answering requests from it."""
