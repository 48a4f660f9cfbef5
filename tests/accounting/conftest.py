import pytest

from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A slow machine must not pass for a ledger that is down."""
    monkeypatch.setattr(LedgerCircuitBreaker, "max_wait_s", 60)


@pytest.fixture
def impatient(patient, monkeypatch):
    monkeypatch.setattr(LedgerCircuitBreaker, "max_wait_s", 0.05)
