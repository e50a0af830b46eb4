import json

import numpy as np
import pytest
import tensorstore as ts

from jaxmem.errors import InputError
from jaxmem.sid.codebook import Codebook
from jaxmem.sid.diagnostics import diagnose

CODEBOOK = Codebook((np.array([[0.0], [10.0], [20.0], [30.0]]), np.array([[-1.0], [1.0]])), 0.0)
VECTORS = np.array([[-1.0], [-2.0], [11.0], [21.5]], np.float32)  # codes (0, 0) twice, (1, 1) and (2, 1)
SID_CODES = np.array([[0, 0], [0, 1], [1, 1], [2, 1]])


@pytest.mark.parametrize("source", [np.asarray, ts.array])
def test_metrics_match_worked_example(source, eight_devices):
    metrics = json.loads(json.dumps(diagnose(CODEBOOK, source(VECTORS), SID_CODES, mesh=eight_devices)))
    assert metrics == {
        "rows": 4,
        "levels": [4, 2],
        "weight": 0.0,
        "reconstruction_error": pytest.approx((0 + 1 + 0 + 0.25) / 4),
        "error_per_level": pytest.approx([(1 + 4 + 1 + 2.25) / 4, 1.25 / 4]),
        "use_per_level": [0.75, 1.0],
        "entropy_per_level": [1.5, 1.0],
        "joint_entropy": 1.5,
        "icr": pytest.approx(1.5 / 2.5),
        "leaves_used": 3,
        "leaf_occupancy": 3 / 8,
        "largest_leaf": 2,
        "collisions": 1,
        "rows_moved": 1,
        "placed_leaf_occupancy": 4 / 8,
        "placed_reconstruction_error": pytest.approx((0 + 9 + 0 + 0.25) / 4),
    }


def test_single_sid_gives_finite_metrics(eight_devices):
    metrics = diagnose(CODEBOOK, VECTORS[:2], np.zeros((2, 2), int), mesh=eight_devices)
    assert (metrics["icr"], metrics["joint_entropy"], metrics["rows_moved"]) == (1.0, 0.0, 0)


def test_sid_codes_must_match_vectors():
    with pytest.raises(InputError, match="4 vectors with 3 addresses"):
        diagnose(CODEBOOK, VECTORS, SID_CODES[:3])
    with pytest.raises(InputError, match="outside levels"):
        diagnose(CODEBOOK, VECTORS, SID_CODES + 1)
