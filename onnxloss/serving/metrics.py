"""What /metrics shows."""

import prometheus_client as prometheus

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"onnxloss_{name}", meaning, labels, registry=self.registry)

        def gauge(name: str, meaning: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"onnxloss_{name}", meaning, registry=self.registry)

        self.requests = counter(
            "requests", "POST requests that have ended. 499 is one that was given up.", "route", "status"
        )
        self.seconds = prometheus.Histogram(
            "onnxloss_request_seconds", "The time that they took.", ["route"], registry=self.registry, buckets=_SECONDS
        )
        self.in_flight = gauge("requests_in_flight", "POST requests that have not ended.")
        self.tokens_asked = counter("tokens_asked", "Tokens in the rows that clients asked about.")
        self.tokens_computed = counter("tokens_computed", "Tokens that went through the model's layers.")
        self.targets_computed = counter("targets_computed", "Tokens whose log-probability was computed.")
        self.batches = counter("batches", "Runs of the model's layers.")
        self.cache_bytes = gauge("cache_bytes", "The size of the prefix cache.")
