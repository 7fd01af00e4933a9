"""What the server tells Prometheus."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from featurestore.deployment.online.reader import OnlineFeatures

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics(Collector):
    def __init__(self, online: OnlineFeatures) -> None:
        self._online = online
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        requests = Counter("featurestore_requests", "Requests for features.", ["status"], registry=registry)
        self._requests = cache(requests.labels)
        self.rows = Counter("featurestore_rows", "Rows answered.", registry=registry)
        self._seconds = Histogram(
            "featurestore_request_seconds", "Time taken to answer.", buckets=_SECONDS, registry=registry
        )

    def observe(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if (view := self._online.view).at:
            name, labels = "featurestore_publication_timestamp_seconds", ["set", "build"]
            gauge = GaugeMetricFamily(name, "The time that the publication stands for.", labels=labels)
            gauge.add_metric([view.name, view.build], view.at.timestamp())
            yield gauge
