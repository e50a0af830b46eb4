import pytest
from starlette.testclient import TestClient

from jaxmem.serve.http import create_http_app
from tests.serve import doubles


@pytest.fixture
def bank(tmp_path):
    with doubles.create_bank(tmp_path / "bank.sqlite") as bank:
        yield bank


@pytest.fixture
def http(bank):
    with TestClient(create_http_app(doubles.create_service(bank)), "http://127.0.0.1:8000") as client:
        yield client
