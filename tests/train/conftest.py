from tests.policy.conftest import one_thread  # noqa: F401
