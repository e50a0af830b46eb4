import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank, NewEntry
from jaxmem.memory.overlay import Overlay
from jaxmem.sid.space import SidSpace

SPACE = SidSpace((2, 3))
ALL_SIDS = list(np.ndindex(*SPACE.levels))
INITIAL_TEXTS = {(1, 2): "last", (0, 1): "first", (1, 0): "middle"}


@pytest.fixture
def bank(tmp_path):
    with Bank.create(tmp_path / "bank.sqlite", SPACE, [NewEntry(*item) for item in INITIAL_TEXTS.items()]) as bank:
        yield bank


def assert_contents(overlay, texts):
    occupied = sorted(sid for sid, text in texts.items() if text)
    assert [overlay.text(sid) for sid in ALL_SIDS] == [texts.get(sid, "") for sid in ALL_SIDS]
    assert overlay.addresses().tolist() == [ALL_SIDS.index(sid) for sid in occupied]
    assert (overlay.sids(), len(overlay)) == (occupied, len(occupied))


def test_random_overlays_match_dicts_without_writing_file(bank):
    original_bytes, rng = bank.path.read_bytes(), random.Random(0)
    views = [(Overlay.of(bank), INITIAL_TEXTS)]
    for step in range(300):
        overlay, texts = rng.choice(views)
        sid, text = rng.choice(ALL_SIDS), rng.choice(["", f"text {step}"])
        views.append((overlay.with_text(sid, text), texts | {sid: text}))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda view: assert_contents(*view), views))

    keys = {(overlay.occupancy, tuple(overlay.sids())) for overlay, _ in views}
    assert len(keys) == len({key for key, _ in keys}) == len({sids for _, sids in keys})
    assert [sids for key, sids in keys if not key] == [tuple(sorted(INITIAL_TEXTS))]
    assert bank.path.read_bytes() == original_bytes


def test_overlay_ignores_later_bank_writes(bank):
    rng, texts, views = random.Random(0), INITIAL_TEXTS, []
    with bank.transaction():
        for step in range(60):
            views.append((Overlay.of(bank), texts))
            sid = rng.choice(ALL_SIDS)
            text = "" if sid in bank and rng.random() < 0.5 else f"text {step}"
            bank.put(sid, text)
            texts = texts | {sid: text}
    for view in views:
        assert_contents(*view)


def test_derived_overlays_share_read_only_indices(bank):
    root = Overlay.of(bank)
    assert root.with_text((0, 1), "revised").addresses() is root.addresses()
    with pytest.raises(ValueError, match="read-only"):
        root.addresses()[0] = 0


def test_overlay_of_empty_bank(tmp_path):
    with Bank.create(tmp_path / "bank.sqlite", SPACE) as bank:
        assert_contents(Overlay.of(bank), {})
        assert_contents(Overlay.of(bank).with_text("<SID_L1_1><SID_L2_1>", "x"), {(1, 1): "x"})


@pytest.mark.parametrize(("sid", "text", "message"), [((2, 0), "x", "not a SID"), ((0, 1), " ", "white")])
def test_invalid_write_is_rejected(bank, sid, text, message):
    with pytest.raises(InputError, match=message):
        Overlay.of(bank).with_text(sid, text)
