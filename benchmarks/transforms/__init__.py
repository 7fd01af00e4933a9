"""Every transform's fit and apply, beside the library call that it replaces."""
