import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
from safetensors.numpy import save_file

from jaxmem.errors import InputError
from jaxmem.sid import blocks, distance
from jaxmem.sid import codebook as codebook_module
from jaxmem.sid.codebook import Codebook, fit_codebook

LEVELS = (6, 4, 3)


@pytest.fixture(scope="module")
def x():
    """More rows than the k-means++ initialization samples."""
    return np.random.default_rng(0).normal(0.2, 1.0, (2500, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def codebook(x, one_device):
    return fit_codebook(x, LEVELS, iterations=5, mesh=one_device)


def assert_centroids_close(first, second):
    for actual, expected in zip(first.centres, second.centres, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def write_tensorstore(x, directory):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(directory)}}
    layout = ts.ChunkLayout(chunk_shape=[300, x.shape[1]])
    store = ts.open(spec, create=True, dtype=x.dtype, shape=x.shape, chunk_layout=layout).result()
    store.write(x).result()
    return store


def test_encode_and_decode_equal_float64(x, codebook, one_device):
    residual, expected = x.astype(np.float64), []
    for centroids in codebook.centres:
        norm_products = np.outer(np.linalg.norm(residual, axis=1), np.linalg.norm(centroids, axis=1))
        squared = ((residual[:, None] - centroids) ** 2).sum(axis=-1)
        expected.append((0.5 * squared + 0.5 * (1 - residual @ centroids.T / norm_products)).argmin(axis=1))
        residual -= centroids[expected[-1]]
    codes = codebook.encode(x, mesh=one_device)
    assert (codes.dtype, codebook.decode(codes).dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(codes, np.stack(expected, axis=1))
    np.testing.assert_allclose(codebook.decode(codes), x - residual, atol=1e-5)


def test_each_level_converges_on_previous_residuals(x, one_device):
    progress = []
    codebook = fit_codebook(x, LEVELS, 0.0, 300, mesh=one_device, on_progress=lambda *step: progress.append(step))
    residual = x.astype(np.float64)
    for centroids, codes in zip(codebook.centres, codebook.encode(x, mesh=one_device).T, strict=True):
        means = [residual[codes == code].mean(axis=0) for code in range(len(centroids))]
        np.testing.assert_allclose(centroids, means, atol=1e-5)
        residual -= centroids[codes]
    assert progress == sorted(set(progress))
    assert progress[-1] == (900, 900)
    assert len(progress) < 900  # Converged early.


def test_fit_is_deterministic_given_seed(x, codebook, one_device):
    assert fit_codebook(x, LEVELS, iterations=5, mesh=one_device).space == codebook.space
    assert fit_codebook(x, LEVELS, iterations=5, seed=1, mesh=one_device).space != codebook.space


def test_eight_devices_equal_one(x, codebook, one_device, eight_devices):
    assert_centroids_close(fit_codebook(x, LEVELS, iterations=5, mesh=eight_devices), codebook)
    np.testing.assert_array_equal(codebook.encode(x, mesh=eight_devices), codebook.encode(x, mesh=one_device))
    ((_, block),) = blocks.BlockLoader(x, eight_devices)
    assert {shard.data.shape[0] for shard in block.x.addressable_shards} == {len(block.x) // 8}


def test_streaming_from_a_store_equals_memory(x, codebook, one_device, tmp_path, monkeypatch):
    reads, read_rows = [], blocks._read_rows
    monkeypatch.setattr(blocks, "_read_rows", lambda x, rows: reads.append(len(rows)) or read_rows(x, rows))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", x[:512].nbytes)
    monkeypatch.setattr(codebook_module, "FIT_BLOCK_BYTES", x[:512].nbytes)
    store = write_tensorstore(x, tmp_path)
    assert_centroids_close(fit_codebook(store, LEVELS, iterations=5, mesh=one_device, resident_bytes=0), codebook)
    sample, *passes = reads
    assert (sample, max(passes), sum(passes)) == (codebook_module.MIN_INIT_ROWS, 512, 15 * len(x))
    # A slice of a TensorStore keeps its parent's row indices.
    expected = codebook.encode(x, mesh=one_device)[100:]
    np.testing.assert_array_equal(codebook.encode(store[100:], mesh=one_device), expected)


def test_large_inputs_get_unpadded_levels_and_the_same_result(x, codebook, one_device, monkeypatch):
    monkeypatch.setattr(distance, "MAX_PADDED_DATASET_BYTES", 0)
    monkeypatch.setattr(codebook_module, "FIT_BLOCK_BYTES", x[:512].nbytes)
    assert_centroids_close(fit_codebook(x, LEVELS, iterations=5, mesh=one_device), codebook)


def test_small_inputs_compile_one_step_for_all_levels(x, one_device, caplog):
    with jax.log_compiles():
        fit_codebook(x, LEVELS, weight=0.123, iterations=2, mesh=one_device)
    assert caplog.text.count("Compiling jit(_reassign_labels)") == 1


def test_max_points_per_centroid_limits_sample(x, one_device):
    """With one centroid and one point per level, the cumulative centroids equal a row instead of the mean."""
    centroids = fit_codebook(x, (1, 1), 0.0, max_points_per_centre=1, mesh=one_device).centres
    for total in np.cumsum(centroids, axis=0):
        assert np.abs(total - x).max(axis=1).min() < 1e-5


def test_jax_array_input_is_not_modified(x, codebook, one_device):
    """Residuals overwrite their block, and on a CPU a block can share the caller's memory."""
    full_block = jnp.array(x[:512])
    expected = codebook.encode(x[:512], mesh=one_device)
    np.testing.assert_array_equal(codebook.encode(full_block, mesh=one_device), expected)
    np.testing.assert_array_equal(full_block, x[:512])


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_invalid_row_is_reported_by_index(value, x, codebook, one_device):
    invalid_vectors = x.copy()
    invalid_vectors[1234, 3] = value
    with pytest.raises(InputError, match="row 1234 "):
        fit_codebook(invalid_vectors, LEVELS, mesh=one_device)
    with pytest.raises(InputError, match="row 1234 "):
        fit_codebook(invalid_vectors, LEVELS, max_points_per_centre=1, mesh=one_device)
    with pytest.raises(InputError, match="row 1234 "):
        codebook.encode(invalid_vectors, mesh=one_device)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.zeros(4), "shape"),
        ("x", np.zeros((0, 4)), "no rows"),
        ("x", np.array([["a"]]), "real numbers"),
        ("x", "vectors.npy", "not str"),
        ("levels", (), "levels"),
        ("levels", (4, 0), "levels"),
        ("levels", (2.5,), "levels"),
        ("levels", 4, "levels"),
        ("weight", 1.5, "weight"),
        ("weight", np.nan, "weight"),
        ("iterations", 0, "iterations"),
        ("restarts", 1.5, "restarts"),
        ("seed", -1, "seed"),
        ("max_points_per_centre", 0, "max_points_per_centre"),
    ],
)
def test_invalid_arguments_are_rejected(name, value, message, x):
    with pytest.raises(InputError, match=message):
        fit_codebook(**{"x": x, name: value})


def test_invalid_dimension_and_codes_are_rejected(x, codebook):
    with pytest.raises(InputError, match="dimension 7"):
        codebook.encode(x[:, :7])
    for code in (-1, 4):
        with pytest.raises(InputError, match="row 1 "):
            codebook.decode([[0, 0, 0], [0, code, 0]])
    with pytest.raises(InputError, match="shape"):
        codebook.decode([[0, 0]])


def test_no_rows_give_no_codes(x, codebook):
    assert codebook.decode(codebook.encode(x[:0])).shape == (0, 8)


def test_fingerprint_covers_centroids_and_weight(codebook):
    perturbed = (*codebook.centres[:-1], np.nextafter(codebook.centres[-1], np.float32(9)))
    spaces = {codebook.space, Codebook(perturbed, 0.5).space, Codebook(codebook.centres, 0.25).space}
    assert len(spaces) == 3


def test_save_and_load(codebook, tmp_path):
    codebook.save(tmp_path / "codebook.safetensors")
    loaded = Codebook.load(tmp_path / "codebook.safetensors")
    assert (loaded.space, loaded.weight) == (codebook.space, 0.5)
    assert_centroids_close(loaded, codebook)
    assert len(list(tmp_path.iterdir())) == 1


def test_damaged_files_are_rejected(codebook, tmp_path):
    path = tmp_path / "codebook.safetensors"
    with pytest.raises(InputError, match=path.name):
        Codebook.load(path)
    codebook.save(path)
    valid_content = path.read_bytes()
    for content, message in [
        (valid_content[:-8], "cannot read"),
        (valid_content[:-4] + bytes(4), "fingerprint"),
        (valid_content.replace(b'"version":"1"', b'"version":"9"'), "format 9 needs a newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            Codebook.load(path)
    save_file({"weights": np.zeros(3)}, path)
    with pytest.raises(InputError, match="its format is None"):
        Codebook.load(path)


def test_warm_start_barely_increases_error_on_sorted_rows():
    x = np.random.default_rng(0).normal(size=(12_000, 16)).astype(np.float32) / np.arange(1, 17) ** 0.5
    x = x[x[:, 0].argsort()]
    warm_started, cold_started = (
        fit_codebook(x, (8, 8), 0.0, start_on_sample=start_on_sample) for start_on_sample in (True, False)
    )
    assert warm_started.space != cold_started.space
    assert warm_started.quantise(x)[1][:, -1].mean() < 1.01 * cold_started.quantise(x)[1][:, -1].mean()
