"""A finished retrieval run, served with a teacher."""

import asyncio

import pytest

from jaxmem import Bank
from jaxmem.serve.backend import MemoryBackend
from jaxmem.serve.service import MemoryService

TEACHER_SOURCE = "def teach(request):\n    return request.messages[0]['content'].split('> ')[1].split('<')[0]\n"
TEXT_BY_QUERY = {"knit woolen mittens": "Knit woolen mittens in the round.", "tune violin": "Tune a violin in fifths."}


def test_teacher_inserts_retrievable_entries_until_model_is_removed(run, tmp_path):
    (tmp_path / "teacher.py").write_text(TEACHER_SOURCE)
    service = MemoryService(MemoryBackend.open(run, [f"teacher.script={tmp_path}/teacher.py:teach"]))
    with Bank.open(run / "bank.sqlite") as bank:
        original_entries = list(bank.entries())

    async def run_scenario():
        for query, text in TEXT_BY_QUERY.items():
            response = await service.record(query, f"> {text}", (await service.recall(query, top=3)).reads)
            assert response.operation == "insert"
            assert text in (await service.recall(query, top=3)).guidance
        (run / "hf").rename(tmp_path / "hf")
        with pytest.raises(Exception, match="the run was replaced"):
            await service.recall("tune violin")

    asyncio.run(run_scenario())
    with Bank.open(run / "bank.sqlite") as bank:
        assert [bank.get(entry.sid) for entry in original_entries] == original_entries
