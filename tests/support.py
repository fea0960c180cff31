"""Helpers for all tests."""

import os

import pytest


def require(condition, reason):
    """Skip a test for users who lack something. CI must have it all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
