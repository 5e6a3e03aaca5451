"""Settings for Hypothesis that make every run search the same examples."""

from hypothesis import HealthCheck, settings

REPEATABLE = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
