"""The store as one HTML page. `page` gathers the data, and the scripts in `assets` draw it in the browser."""

from featurestore.audit.report.page import write_report

__all__ = ["write_report"]
