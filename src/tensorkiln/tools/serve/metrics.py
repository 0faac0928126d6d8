"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    """A label never holds what a client wrote, or the series would grow without bound."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "tensorkiln_requests", "Requests answered, by HTTP status.", ["model", "status"], registry=registry
        )
        self.pending = Gauge(
            "tensorkiln_pending_requests", "Requests accepted and not yet answered.", ["model"], registry=registry
        )
        self.request_seconds = Histogram(
            "tensorkiln_request_seconds", "From acceptance to answer.", ["model"], registry=registry, buckets=_SECONDS
        )
        self.run_seconds = Histogram(
            "tensorkiln_run_seconds", "The time of each run.", ["model"], registry=registry, buckets=_SECONDS
        )
        self.generated_tokens = Counter(
            "tensorkiln_generated_tokens", "The tokens of a language model's replies.", ["model"], registry=registry
        )
        self.cut_texts = Counter(
            "tensorkiln_truncated_texts", "The texts that were cut at the longest length.", ["model"], registry=registry
        )
        self.sound_seconds = Counter(
            "tensorkiln_audio_seconds", "The sound that has been transcribed.", ["model"], registry=registry
        )
        self.batch_requests = Histogram(
            "tensorkiln_batch_requests", "The requests in each run.", ["model"], registry=registry, buckets=_REQUESTS
        )
