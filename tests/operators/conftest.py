"""Profiles. For a campaign: `pytest tests/operators/test_hostile.py --hypothesis-profile long`."""

from hypothesis import HealthCheck, settings

# First calls compile kernels, so nothing may depend on how long an example takes.
settings.register_profile(
    "quick",
    max_examples=16,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=6)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=400, derandomize=False, print_blob=True
)
settings.load_profile("quick")
