import io
import json
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_identical, planted

import probdr
from probdr._core.pytree import Struct
from probdr._io.records import BY_CLASS, BY_TAG, RECORDS, Record


@pytest.fixture
def x(rng):
    return planted(rng)


@pytest.fixture
def saved(x, tmp_path):
    probdr.save(tmp_path / "fit.npz", probdr.PCA(2).fit(x))
    return tmp_path / "fit.npz"


def rewrite(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays["header"]))
    change(header, arrays)
    np.savez(path, **arrays | {"header": json.dumps(header)})


def test_posteriors_moments_and_stacks_come_back_whole(x, tmp_path):
    table = pd.DataFrame(x, columns=["é", 1, 2.5, ("a", 1), "1", "$x$"])
    post = probdr.infer(probdr.PPCA(2, prior_scale=2), table, key=0)
    for obj in (jax.vmap(probdr.PCA(2).fit)(np.stack([x, x])), probdr.Moments.from_data(table), post):
        probdr.save(tmp_path / "saved", obj)
        assert_identical(probdr.load(tmp_path / "saved"), obj)
    assert_identical(probdr.load(tmp_path / "saved").embed(table.iloc[:, ::-1]), post.embed(x))
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_damage_anywhere_is_caught_or_harmless(saved):
    whole, original = saved.read_bytes(), probdr.load(saved)
    n_caught = 0
    for place in range(0, len(whole), 13):
        saved.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="damaged"):
            probdr.load(saved)
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert_identical(probdr.load(saved), original)
        except ValueError:
            n_caught += 1
    assert n_caught > 0.8 * len(whole) / 13


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, arrays: header.update(version=3), "format version 3, newer"),
        (lambda header, arrays: header.update(version=0), "not a probdr file"),
        (lambda header, arrays: header["object"]["fields"].update(mean={"set": []}), "unknown kind"),
        (lambda header, arrays: header.update(format="other"), "not a probdr file"),
        (lambda header, arrays: header["object"].update({"type": "Path"}), "not a probdr file"),
        (lambda header, arrays: header["object"]["fields"].pop("mean"), "damaged"),
        (lambda header, arrays: arrays.pop("object.mean"), "damaged"),
        (lambda header, arrays: arrays.update({"object.mean": np.zeros(1, "f4")}), "does not match"),
        (lambda header, arrays: arrays.update({"object.mean": np.array([print])}), "OBJECT array"),
    ],
)
def test_an_altered_file_is_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(ValueError, match=message):
        probdr.load(saved)


def test_a_foreign_archive_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    with pytest.raises(ValueError, match="no header"):
        probdr.load(tmp_path / "other.npz")


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    before = saved.read_bytes()

    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        probdr.save(saved, probdr.PCA(3))
    with pytest.raises(TypeError, match="not dict"):
        probdr.save(saved, {})
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_float64_loaded_without_x64_warns(x, tmp_path):
    with jax.enable_x64(True):
        fit = probdr.PCA(2).fit(x)
        probdr.save(tmp_path / "fit.npz", fit)
        assert_identical(probdr.load(tmp_path / "fit.npz"), fit)
        expected = np.asarray(fit.transform(x))
    with pytest.warns(probdr.DataWarning, match="float64"):
        assert_close(probdr.load(tmp_path / "fit.npz").transform(x), expected, 1e-5)


def test_settings_swept_from_numpy_load_without_a_warning(rng, tmp_path):
    x = rng.normal(size=(30, 4))
    probdr.save(tmp_path / "fits", jax.vmap(lambda r: probdr.CCA(1, ridge=r).fit(x[:, :2], x[:, 2:]))(np.ones(2)))
    assert probdr.load(tmp_path / "fits").model.ridge.tolist() == [1, 1]


def test_float64_fetched_to_the_host_is_saved_whole(x, tmp_path):
    with jax.enable_x64(True):
        fit = jax.device_get(probdr.PCA(2).fit(x))
    probdr.save(tmp_path / "fit.npz", fit)
    with jax.enable_x64(True):
        assert_identical(probdr.load(tmp_path / "fit.npz"), fit)


def test_an_array_that_claims_to_be_huge_is_refused_before_any_of_it_is_allocated(saved, tmp_path):
    lie = io.BytesIO()
    np.lib.format.write_array_header_1_0(lie, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(saved) as original, zipfile.ZipFile(tmp_path / "huge.npz", "w") as altered:
        for name in original.namelist():
            altered.writestr(name, lie.getvalue() + bytes(24) if name == "object.mean.npy" else original.read(name))
    with pytest.raises(ValueError, match="damaged"):
        probdr.load(tmp_path / "huge.npz")


def test_a_path_may_start_at_home_but_may_not_be_a_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    probdr.save("~/f.npz", probdr.PCA(3))
    assert probdr.load("~/f.npz").n_components == 3
    for folder in (f"{tmp_path}/new/", tmp_path):
        with pytest.raises(IsADirectoryError, match="names a folder"):
            probdr.save(folder, probdr.PCA(3))
    assert [path.name for path in tmp_path.iterdir()] == ["f.npz"]


def test_dicts_lists_and_tuples_come_back_as_they_were(x, tmp_path):
    fit = probdr.PCA(2).fit(x)
    results = {"fits": [fit, fit.model], ("a/b", 1): (None, "text", 2.5), 3: {"array": fit.mean}}
    probdr.save(tmp_path / "results", results)
    restored = probdr.load(tmp_path / "results")
    assert list(restored) == list(results)
    for key, value in results.items():
        assert_identical(restored[key], value)
    with pytest.raises(TypeError, match=r"Cannot save object\.1, which is a set"):
        probdr.save(tmp_path / "results", [fit, {1}])


def test_numpys_scalars_stay_hashable_and_large_integers_stay_whole(tmp_path):
    class Mine(probdr.LatentModel):
        depth: int = 1
        prior = decode = None

    probdr.save(tmp_path / "results", {np.int64(1): Mine(2, depth=np.int64(3)), "ids": np.array([5_000_000_001])})
    restored = probdr.load(tmp_path / "results", models=[Mine])
    assert (restored[1].depth, restored["ids"].tolist()) == (3, [5_000_000_001])


def test_a_file_names_no_class_and_no_private_field():
    assert len(BY_TAG) == len(BY_CLASS) == len(RECORDS)
    assert [name for record in RECORDS for name in record.fields if name.startswith("_")] == []
    exported = {
        own for own in vars(probdr).values() if isinstance(own, type) and issubclass(own, probdr.Model | probdr.Fit)
    }
    assert exported - BY_CLASS.keys() == {probdr.Model, probdr.Fit, probdr.LatentModel}


def test_a_class_and_a_field_can_be_renamed_without_touching_the_format(saved, monkeypatch):
    class Ending(Struct):
        code: jax.Array
        n_iter: jax.Array
        objective: jax.Array

    monkeypatch.setitem(BY_TAG, "info", Record("info", Ending, {"status": "code"}))
    assert probdr.load(saved).info.code == 0
