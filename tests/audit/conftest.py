import pytest

from tests.support.ledger import AuditLogFixture


@pytest.fixture
def ledger(tmp_path):
    ledger = AuditLogFixture(tmp_path)
    yield ledger
    ledger.log.close()
