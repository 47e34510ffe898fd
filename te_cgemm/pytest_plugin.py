"""Runs tests marked `ranks` on several processes. Turn it on with `-p te_cgemm.pytest_plugin`."""

from te_cgemm._src.tools.pytest_plugin import pytest_addoption, pytest_configure

__all__ = ["pytest_addoption", "pytest_configure"]
